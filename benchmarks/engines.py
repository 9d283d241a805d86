"""One training step on each engine: the same stock model in fp32, clipping at 1, and fused AdamW."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import hyper_parallel
from hyper_parallel.core.optimizer.elementwise import AdamW

LR, WEIGHT_DECAY, MAX_NORM = 1e-4, 0.01, 1.0

Step = Callable[[Tensor], Tensor]
"""Trains on this rank's token ids, and returns the loss."""


def ours(model: nn.Module, **strategy: object) -> Step:
    """The step of `hyper-parallel train`."""
    hyper_parallel.parallelize(model, hyper_parallel.Strategy(**strategy))
    optimizer = AdamW(dict(model.named_parameters()), WEIGHT_DECAY)

    def step(ids: Tensor) -> Tensor:
        loss = hyper_parallel.forward_backward(model, [{"input_ids": ids, "labels": ids}])
        hyper_parallel.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step(LR)
        model.zero_grad()
        return loss

    return step


def fully_sharded(model: nn.Module, fully_shard: Callable[..., object]) -> Step:
    """A script written for FSDP2, with the model's own loss and torch's clipping and optimizer."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return _stock_step(model)


def ddp(model: nn.Module) -> Step:
    return _stock_step(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True))


def deepspeed(model: nn.Module, stage: int) -> Step:
    from deepspeed import initialize

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7},
    }
    engine, *_ = initialize(model=model, optimizer=_stock_adamw(model), config=config)

    def step(ids: Tensor) -> Tensor:
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def _stock_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=WEIGHT_DECAY, fused=True)


def _stock_step(model: nn.Module) -> Step:
    optimizer = _stock_adamw(model)

    def step(ids: Tensor) -> Tensor:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


ENGINES: dict[str, Callable[[nn.Module], Step]] = {
    "ours": ours,
    "ours-process-group": partial(ours, transport="process_group"),
    "ours-fully-shard": partial(fully_sharded, fully_shard=hyper_parallel.fully_shard),
    "ddp": ddp,
    "fsdp2": partial(fully_sharded, fully_shard=fsdp.fully_shard),
    "deepspeed-3": partial(deepspeed, stage=3),
}
