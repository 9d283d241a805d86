"""Leaving a rank its own stages of a planned model, and running steps on them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hyper_parallel.core.dtensor.split import Staging
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.core.products import WeightGradients
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.distributed.expert_parallel.layer import RoutedExperts, has_plain_kernel
from hyper_parallel.distributed.mesh import Meshes, groups_within_pipelines
from hyper_parallel.distributed.pipeline.call import PipelinedForward
from hyper_parallel.distributed.pipeline.executor import Executor, Passes
from hyper_parallel.distributed.pipeline.links import Links, Wires
from hyper_parallel.distributed.pipeline.reductions import Reductions
from hyper_parallel.distributed.pipeline.schedule import Action, Schedule, make_schedule
from hyper_parallel.distributed.pipeline.stage import blank
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.projections import find_projections, is_fused_experts
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)

_KEPT_LINKS = 8  # each for one number of micro-batches, in training or in evaluation


class Pipeline:
    def __init__(self, model: nn.Module, plan: Plan, meshes: Meshes, products: WeightGradients) -> None:
        assert plan.pipeline is not None
        self._model, self._plan, self._meshes = model, plan, meshes
        self._products = products if plan.strategy.pp_schedule == "zbv" else None
        self._is_running = self._has_trained = False
        self._links: dict[tuple[int, bool], tuple[Links, Sequence[Action]]] = {}
        upward, downward = (self._group(range(plan.strategy.pp), use) for use in ("upward", "downward"))
        assert upward is not None
        assert downward is not None
        cuts = plan.pipeline.cuts
        side_inputs = len(cuts.token_inputs) + sum(each.length or 1 for each in cuts.shared_entries)
        self._wires = Wires(upward, downward, get_platform(), side_inputs)
        self._wires.connect([stage.rank for stage in cuts.stages])
        self._pipelined = PipelinedForward(model, plan, self._wires, meshes.named["pp"].get_group())
        wrap(plan.anatomy.stock_in(model), self._call, Order.PARALLEL)
        plan.anatomy.stock_in(model).get_input_embeddings().register_forward_pre_hook(self._refuse_inner_call)

    def mark_parameters(self) -> None:
        """Tell this rank's parameters who else holds them, before they are sharded."""
        holders = {name: self._plan.pipeline_ranks_of(name) for name in self._plan.parameters}
        groups = {ranks: self._group(ranks, "tied") for ranks in dict.fromkeys(holders.values()) if len(ranks) > 1}
        for name, param in self._model.named_parameters():
            Staging(self._meshes.named["pp"].get_group(), groups.get(holders[name])).attach_to(param)

    def run(self, passes: Passes) -> None:
        strategy = self._plan.strategy
        schedule = make_schedule(strategy.pp_schedule, strategy.pp, strategy.chunks, len(passes.batches))
        if torch.is_grad_enabled() and passes.batches and not self._has_trained:
            self._has_trained = True
            _report_idle_share(schedule, len(passes.batches))
        # Taken out while in use, so that those of a failed step are not used again.
        key = len(passes.batches), torch.is_grad_enabled()
        if (kept := self._links.pop(key, None)) is None:
            schedule = schedule if torch.is_grad_enabled() else schedule.forward_only()
            kept = Links(schedule, self._wires), schedule.actions[self._wires.rank]
        links, actions = kept
        executor = Executor(self._model, self._plan, passes, links, self._reductions, self._products)
        with self._running(), self._reductions.step(len(passes.batches)):
            executor.run(actions)
        self._links = dict([*self._links.items(), (key, kept)][-_KEPT_LINKS:])

    @cached_property
    def _reductions(self) -> Reductions:
        return Reductions(self._model, self._plan, self._wires.rank)

    def _group(self, ranks: Sequence[int], use: str) -> ProcessGroup | None:
        return groups_within_pipelines(self._meshes, ranks, use, self._plan.strategy.timeout_s)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False

    def _call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:  # one stage of a step
            return forward(*args, **kwargs)
        with self._running():
            return self._pipelined(forward, *args, **kwargs)

    def _refuse_inner_call(self, *_: Any) -> None:
        if not self._is_running:
            raise ConfigError(
                "With parallel.pp, a rank has only a part of the model, so its modules cannot be called on their own. "
                "Call the whole model."
            )


def keep_pipeline_stages(
    model: nn.Module, plan: Plan, meshes: Meshes, mp_policy: MixedPrecisionPolicy, products: WeightGradients
) -> Pipeline | None:
    if plan.pipeline is None:
        return None
    _blank_other_stages(model, plan, meshes.named["pp"].get_local_rank(), mp_policy)
    if plan.strategy.pp_schedule == "zbv":
        for name in plan.blocks_of(get_platform().get_rank()):
            _postpone_weight_gradients(model.get_submodule(name), products)
    return Pipeline(model, plan, meshes, products)


def _report_idle_share(schedule: Schedule, micro_batches: int) -> None:
    if get_platform().get_rank() == 0:
        fact = (
            f"With {micro_batches} micro-batches a step, the pipeline is idle {schedule.idle_share():.0%} of the time"
        )
        if micro_batches < len(schedule.actions):
            logger.warning("%s. Raise train.global_batch, or lower train.micro_batch.", fact)
        else:
            logger.info("%s, if its stages are equal.", fact)


def _blank_other_stages(model: nn.Module, plan: Plan, rank: int, mp_policy: MixedPrecisionPolicy) -> None:
    """A parameter that this rank holds stays under all its names."""
    platform, uncast = get_platform(), plan.anatomy.fp32_parameters_in(model)
    foreign: set[Tensor] = {p for name, p in model.named_parameters() if rank not in plan.pipeline_ranks_of(name)}
    elsewhere = tuple(f"{name}." for name in set(plan.blocks) - set(plan.blocks_of(platform.get_rank())))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    foreign |= set(buffers.values()) - {each for name, each in buffers.items() if not name.startswith(elsewhere)}
    for module in model.modules():
        held = (*module.named_parameters("", False, False), *module.named_buffers("", False, False))
        for name, tensor in (each for each in held if each[1] in foreign):
            is_cast = tensor.is_floating_point() and tensor not in uncast  # masks and tables follow its type
            dtype = (mp_policy.param_dtype if is_cast else None) or tensor.dtype
            delattr(module, name)
            vars(module)[name] = blank(tensor.shape, dtype, platform.device)


def _postpone_weight_gradients(block: nn.Module, products: WeightGradients) -> None:
    for _, projection in find_projections(block):
        projection.multiply_with(products.linear)
    for module in block.modules():
        if is_fused_experts(module) and has_plain_kernel(module):
            wrap(module, RoutedExperts(module, len(module.get_parameter("down_proj")), None, products), Order.KERNEL)
