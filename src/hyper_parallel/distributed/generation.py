"""`generate` on a parallel model: the ranks that share a prompt pick the same tokens, and stop together."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from transformers import MaxTimeCriteria, StoppingCriteriaList

from hyper_parallel.core.communication.collectives import broadcast_over, groups_of, reduce_over
from hyper_parallel.core.fully_shard.module import HSDPModule, scheduler_of
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.pipeline.cache import UnknownCacheError
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)


def agree_in_generate(model: nn.Module, plan: Plan, meshes: Meshes) -> None:
    """Call it once `model` is sharded."""
    groups = groups_of(meshes.named["pp", "cp", "tp"])
    if not groups or not callable(generate := getattr(model, "generate", None)):
        return
    run = _PipelinedGenerate(model, generate, plan, meshes) if plan.pipeline else generate

    @wraps(generate)
    def agreeing(*args: Any, **kwargs: Any) -> Any:
        if (max_time := _max_time(model, *args, **kwargs)) is not None:
            criteria = [*(kwargs.get("stopping_criteria") or ()), _SharedDeadline(max_time, groups)]
            kwargs |= {"max_time": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        with _drawing_alike(groups):
            return run(*args, **kwargs)

    vars(model)["generate"] = agreeing


def keep_all_tokens(model: nn.Module, plan: Plan) -> None:
    """Given the places of the logits in place of their number, a model drops no token before its head."""

    def with_places(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(count := kwargs.get("logits_to_keep"), int) and count:
            tokens = tensors_in((args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")))[0]
            kwargs["logits_to_keep"] = torch.arange(tokens.size(1), device=tokens.device)[-count:]
        return forward(*args, **kwargs)

    if plan.drops_tokens:
        wrap(plan.anatomy.stock_in(model), with_places, Order.PARALLEL)


class _PipelinedGenerate:
    def __init__(self, model: nn.Module, generate: Callable[..., Any], plan: Plan, meshes: Meshes) -> None:
        self._model, self._generate, self._groups = model, generate, groups_of(meshes.named["pp"])
        self._stock, self._keeps_weights = plan.anatomy.stock_in(model), not plan.strategy.pp_regather
        self._overrides: dict[str, bool] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._overrides is None:
            self._overrides = {} if self._can_keep_cache() else {"use_cache": False}
        with ExitStack() as undo:
            undo.enter_context(scheduler_of(cast(HSDPModule, self._model)).one_step(self._keeps_weights))
            # With dropout on, each stage draws another amount.
            undo.enter_context(self._stock.register_forward_hook(lambda *_: _agree(self._groups)))
            return self._generate(*args, **kwargs | self._overrides)

    def _can_keep_cache(self) -> bool:
        platform = get_platform()
        try:
            with torch.no_grad(), platform.seeded(0):
                self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=platform.device), use_cache=True)
        except UnknownCacheError as error:
            if platform.get_rank() == 0:
                logger.warning("A pipeline cannot divide %s, so generate runs without a cache, slowly.", error.what)
            return False
        return True


class _SharedDeadline(MaxTimeCriteria):
    """Clocks differ, and a rank that went on alone would wait for the others for ever."""

    def __init__(self, max_time: float, groups: Sequence[ProcessGroup]) -> None:
        super().__init__(max_time)
        self._groups = groups

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        has_passed: Tensor = super().__call__(*args, **kwargs)
        return reduce_over(has_passed.int(), self._groups, ReduceOp.MAX).bool()


def _max_time(model: Any, /, _inputs: Any = None, generation_config: Any = None, *_: Any, **kwargs: Any) -> Any:
    """From where `generate` would take it."""
    limits = (
        getattr(each, "max_time", None) for each in (generation_config, getattr(model, "generation_config", None))
    )
    return kwargs.get("max_time", next((each for each in limits if each is not None), None))


@contextmanager
def _drawing_alike(groups: Sequence[ProcessGroup]) -> Iterator[None]:
    """From the first rank's generators. Ranks that were in step with it stay so, and the others get their own back."""
    platform = get_platform()
    own = platform.random_state()
    _agree(groups)
    was_in_step = list(map(torch.equal, own, platform.random_state()))
    try:
        yield
    finally:
        states = zip(was_in_step, platform.random_state(), own, strict=True)
        platform.set_random_state([now if is_shared else before for is_shared, now, before in states])


def _agree(groups: Sequence[ProcessGroup]) -> None:
    states = get_platform().random_state()
    for state in states:
        broadcast_over(state, groups)
    get_platform().set_random_state(states)
