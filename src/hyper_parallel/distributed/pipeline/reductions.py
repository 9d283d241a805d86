"""When a stage's gradients are reduced over the data ranks, and how tied ones are summed over the stages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed import ProcessGroup, ReduceOp

from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.communication.waits import waiting
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.fully_shard.module import sites_under
from hyper_parallel.core.fully_shard.states import OptimizerLevel
from hyper_parallel.core.fully_shard.unit import Unit
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.pipeline.schedule import Action
from hyper_parallel.distributed.plan import Plan


class Reductions:
    """Blocks reduce after each micro-batch where that saves memory, and otherwise after their last.

    What is outside the blocks may serve several stages, so it is reduced when the step ends.
    """

    def __init__(self, model: nn.Module, plan: Plan, rank: int) -> None:
        assert plan.pipeline is not None
        self._model, self._keeps_weights = model, not plan.strategy.pp_regather
        self._scheduler = sites_under([model])[0].driver.scheduler
        self._units = {
            number: _units_in([model.get_submodule(name) for name in plan.blocks[stage.start : stage.end]])
            for number, stage in enumerate(plan.pipeline.cuts.stages)
            if stage.rank == rank
        }
        self._last_micro_batch = 0

    @contextmanager
    def step(self, micro_batches: int) -> Iterator[None]:
        self._last_micro_batch = micro_batches - 1
        with _ties_summed(self._model), self._scheduler.one_step(self._keeps_weights):
            for unit in self._scheduler.units:
                unit.requires_gradient_sync = False
            yield

    @contextmanager
    def during(self, backward: Action) -> Iterator[None]:
        """The engine's hooks then reduce each block's gradients while those of the block before are computed."""
        is_last = backward.micro_batch == self._last_micro_batch
        for unit in self._units[backward.stage]:
            mesh, zero = unit.options.mesh, unit.options.zero_stage
            unit.requires_gradient_sync = is_last or (zero is not OptimizerLevel.SHARD_OPT and mesh.shape[-1] > 1)
            unit.requires_all_reduce = is_last or mesh.ndim == 1
        yield
        for unit in self._units[backward.stage]:
            unit.requires_gradient_sync = False

    def reduce_if_due(self, weights: Action) -> None:
        with self.during(weights):
            for unit in reversed(self._units[weights.stage]):
                unit.has_new_gradients = True
                self._scheduler.reduce(unit)


def _units_in(blocks: Sequence[nn.Module]) -> list[Unit]:
    return list(dict.fromkeys(unit for site in sites_under(blocks) for unit in site.units))


@contextmanager
def _ties_summed(model: nn.Module) -> Iterator[None]:
    """Only the gradients that the block adds are summed. Earlier ones have been."""
    tied: defaultdict[ProcessGroup, list[nn.Parameter]] = defaultdict(list)
    for param in model.parameters() if torch.is_grad_enabled() else ():
        if param.requires_grad and (staging := layout_of(param).staging) and staging.holders:
            tied[staging.holders].append(param)
    earlier = {param: param.grad for params in tied.values() for param in params}
    for param in earlier:
        param.grad = None
    yield
    for group, params in tied.items():  # in the order of the whole model, so no two groups wait for each other
        has_gradient = torch.tensor([param.grad is not None for param in params], dtype=torch.int32, device="cpu")
        with waiting(for_stage=True):
            reduce_over(has_gradient, [group], ReduceOp.MAX)
        for param, anywhere in zip(params, has_gradient, strict=True):
            if anywhere:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                reduce_over(local_of(param.grad), [group])
            if (before := earlier[param]) is not None:
                param.grad = before if param.grad is None else before.add_(param.grad)
