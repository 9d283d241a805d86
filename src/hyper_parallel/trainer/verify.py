"""A strategy against the stock model in one process: the loss, and every gradient."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ReduceOp

from hyper_parallel.codegen.running import Bundle
from hyper_parallel.config import RunConfig
from hyper_parallel.core.collectives import reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.matrix_library import without_onednn
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.data import Row, collate, load_tokenizer, prepare_data
from hyper_parallel.distributed import forward_backward, plan_of
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.models.build import build_on_meta, load_model_config
from hyper_parallel.models.shrink import shrink_config, without_dropout
from hyper_parallel.models.structure import find_blocks, ordinary_tokens
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.reference import (
    adapter_value,
    load_stock,
    save_perturbed,
    shortened,
    stock_backward,
    synthetic_rows,
)
from hyper_parallel.trainer.setup import Blueprint, resolve_auto

TOLERANCE = 1e-4
_NOISE_FLOOR = 1e-3
"""A gradient below this share of the largest is measured against that share, as it may be rounding noise alone."""
_SHRUNK_ROW_LENGTH = 96


class Verdict(TypedDict):
    """Errors are relative. It is a plain dict, so that the launcher can read it without importing transformers."""

    ok: bool
    loss_error: float
    gradient_error: float
    worst_parameter: str
    tolerance: float
    loss: float
    parameters: int
    strategy: str


@without_onednn()  # it rounds otherwise than the stock model's products, and some models magnify that a thousandfold
def verify(config: RunConfig, shrink: bool = False) -> Verdict | None:
    """Call on every rank of one host. The first also runs the stock model, and returns the verdict."""
    platform = get_platform()
    bundle = Bundle(resolve_auto(config, platform), has_fewer_data_ranks=shrink) if config.model.generated else None
    config = resolve_auto(_deterministic(config), platform)
    model_config = load_model_config(config.model)
    rows = _first_rows(config, model_config.get_text_config(decoder=True).vocab_size)
    if shrink:
        config, model_config = _shrunk(config, model_config)
    model_config = without_dropout(model_config)
    tokens = ordinary_tokens(model_config)
    if rows and shrink:
        rows = [shortened(row, _SHRUNK_ROW_LENGTH, tokens) for row in rows]
    rows = rows or synthetic_rows(_row_count(config), min(config.data.seq_len, _SHRUNK_ROW_LENGTH), tokens)

    platform.join_world(config.parallel.timeout_s)
    with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as scratch:
        if shrink or config.model.init == "random":  # both sides then load the same files
            folder = [scratch]
            if platform.get_rank() == 0:
                save_perturbed(model_config, config.model, Path(scratch), config.train.seed)
            dist.broadcast_object_list(folder)
            stored = config.model.model_copy(update={"path": folder[0], "init": "pretrained"})
            config = config.model_copy(update={"model": stored})
        model = Blueprint.of(config, model_config, bundle).build()
        loss = _parallel_backward(model, rows, config.train.micro_batch)
        gradients = _whole_gradients(model)
        if platform.get_rank() != 0:
            return None
        stock = load_stock(model_config, config.model).to(platform.device)
    return _compare(model, loss, gradients, stock, stock_backward(stock, rows, parallelism_of(model).loss.traits))


def verify_shrunk(config: RunConfig) -> Verdict | None:
    return verify(config, shrink=True)


def _shrunk(config: RunConfig, model_config: Any) -> tuple[RunConfig, Any]:
    """With a block for each pipeline stage that has any."""
    strategy = config.parallel
    layers = (1,) * (strategy.pp * strategy.chunks) if strategy.pp_layers == "auto" else strategy.pp_layers
    small = shrink_config(model_config, least_blocks=max(2, sum(map(bool, layers))))
    if strategy.pp_layers != "auto":
        cut, blocks = (
            [min(count, 1) for count in layers],
            len(find_blocks(build_on_meta(small, config.model, torch.float32))),
        )
        cut[cut.index(1)] += blocks - sum(cut)
        strategy = strategy.model_copy(update={"pp_layers": tuple(cut)})
    return config.model_copy(update={"parallel": strategy}), small


def _deterministic(config: RunConfig) -> RunConfig:
    """In fp32 and without dropout, where any difference beyond rounding is a fault."""
    lora = config.model.lora and config.model.lora.model_copy(update={"dropout": 0.0})
    model, train = config.model.model_copy(update={"lora": lora}), config.train.model_copy(update={"precision": "fp32"})
    return config.model_copy(update={"model": model, "train": train})


def _row_count(config: RunConfig) -> int:
    """Enough for accumulation, for a full pipeline, and for ranks with unequal numbers of rows."""
    strategy = config.parallel
    return config.train.micro_batch * strategy.dp_replicate * int(strategy.dp_shard) * strategy.pp + 1


def _first_rows(config: RunConfig, vocabulary: int) -> list[Row]:
    """Rows with labels from the start of the run, or none if the config names no data."""
    if not config.data.train:
        return []
    tokenizer = load_tokenizer(config.model, config.data)
    steps = prepare_data(config.data, tokenizer, vocab_size=vocabulary, seed=config.train.seed).steps(
        _row_count(config)
    )
    return next(step.rows for step in steps if any((row.shift_labels >= 0).any() for row in step.rows))


def _parallel_backward(model: nn.Module, rows: list[Row], micro_batch: int) -> float:
    for name, param in model.named_parameters():
        if (value := adapter_value(name, layout_of(param).shape)) is not None:
            layout_of(param).take(value, local_of(param))
    plan = plan_of(model)
    own = rows[plan.data_rank(dist.get_rank()) :: plan.data_ranks]
    batches = [collate(own[start : start + micro_batch]) for start in range(0, len(own), micro_batch)]
    return forward_backward(model, batches).item()


def _whole_gradients(model: nn.Module) -> dict[str, list[Tensor]]:
    """On the first rank: the lowest and the highest value that any replica has of each gradient."""
    gradients, pipeline = {}, parallelism_of(model).meshes.named["pp"]
    leads_stage = int(pipeline.mesh[0]) == 0
    for name, param in model.named_parameters():
        if param.grad is not None:
            layout, local = layout_of(param), local_of(param.grad)
            extremes = [reduce_over(local.clone(), layout.copied_over, op) for op in (ReduceOp.MIN, ReduceOp.MAX)]
            wholes = [layout.assemble(each, owner=0) for each in extremes[: 2 if layout.copied_over else 1]]
            if leads_stage:
                gradients[name] = [whole.cpu() for whole in wholes]
    if not leads_stage or pipeline.size() == 1:
        return gradients
    of_stages: list[Any] | None = [None] * pipeline.size() if dist.get_rank() == 0 else None
    dist.gather_object(gradients, of_stages, group=pipeline.get_group(), group_dst=0)
    return {name: wholes for of_stage in of_stages or () for name, wholes in of_stage.items()}


def _compare(
    model: nn.Module, loss: float, gradients: Mapping[str, list[Tensor]], stock: nn.Module, stock_loss: float
) -> Verdict:
    expected = {name: param.grad.cpu() for name, param in stock.named_parameters() if param.grad is not None}
    floor = _NOISE_FLOOR * max(_norm(gradient) for gradient in expected.values())
    errors = {}
    for name in dict.fromkeys((*expected, *gradients)):
        reference = expected.get(name, torch.zeros(()))
        difference = max(_norm(whole - reference) for whole in gradients.get(name, [torch.zeros(())]))
        errors[name] = difference / max(_norm(reference), floor)
    worst = max(errors, key=lambda name: errors[name] if math.isfinite(errors[name]) else math.inf)
    loss_error = abs(loss - stock_loss) / abs(stock_loss)
    return Verdict(
        ok=loss_error <= TOLERANCE and errors[worst] <= TOLERANCE,
        loss_error=loss_error,
        gradient_error=errors[worst],
        worst_parameter=worst,
        tolerance=TOLERANCE,
        loss=loss,
        parameters=len(errors),
        strategy=plan_of(model).summary,
    )


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
