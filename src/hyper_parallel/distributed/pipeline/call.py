"""Calling a model whose blocks are spread over a pipeline, as `generate` does for each token.

Each rank runs the model's forward once, through all its stages. The last stage's output then goes to every rank.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.cache_utils import Cache

from hyper_parallel.core.communication.collectives import broadcast_over, sendable
from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.distributed.pipeline.cache import UnknownCacheError, check_cache, count_tokens
from hyper_parallel.distributed.pipeline.links import Wires
from hyper_parallel.distributed.pipeline.stage import Carried, side_inputs_of, through_stages, until_the_end
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.errors import ConfigError, DataError
from hyper_parallel.platform import get_platform


@dataclass
class _Seen:
    """What one forward has shown so far."""

    wants_cache: bool
    ids_shape: torch.Size
    hidden: Tensor | None = None
    cache: Cache | None = None
    router_logits: list[Tensor] = field(default_factory=list)


class PipelinedForward:
    """Stands around the stock model's forward. All ranks of the pipeline call it with the same inputs."""

    def __init__(self, model: nn.Module, plan: Plan, wires: Wires, group: ProcessGroup) -> None:
        assert plan.pipeline is not None
        self._model, self._stock, self._wires, self._group = model, plan.anatomy.stock_in(model), wires, group
        self._blocks, self._cuts, self._routers = plan.blocks, plan.pipeline.cuts, plan.pipeline.traits.routers
        self._own = [number for number, stage in enumerate(self._cuts.stages) if stage.rank == wires.rank]
        self._blocks_elsewhere = [
            index for stage in self._cuts.stages if stage.rank != wires.rank for index in range(stage.start, stage.end)
        ]

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check(args, kwargs)
        drops_cache = self._stock.training and self._stock.is_gradient_checkpointing
        input_ids = tensors_in((kwargs.get("input_ids"), args, kwargs))[0]
        seen = _Seen(bool(self._setting("use_cache", kwargs)) and not drops_cache, input_ids.shape)
        with torch.no_grad():
            output = self._run_own_stages(partial(forward, *args, **kwargs | {"return_dict": True}), seen)
            if seen.cache is not None and seen.hidden is not None:
                count_tokens(seen.cache, self._blocks_elsewhere, seen.hidden)
            output = self._from_last_stage(output, seen.cache)
        for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
            if tensor.is_floating_point() and not tensor.requires_grad:
                tensor.requires_grad_().register_hook(_refuse_backward)
        return output if self._setting("return_dict", kwargs) else output.to_tuple()

    def _check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        for name, value in {"a positional argument": args, **kwargs}.items():
            if name != "attention_mask" and any(t.is_floating_point() and t.ndim > 1 for t in tensors_in(value)):
                raise DataError(f"A pipeline takes only token ids, and was given {name}. Use parallel.pp=1.")
        for name in ("output_hidden_states", "output_attentions", *["output_router_logits"] * (not self._routers)):
            if self._setting(name, kwargs):
                raise ConfigError(f"{name} needs all blocks on one rank. Leave it out, or use parallel.pp=1.")

    def _setting(self, name: str, kwargs: Mapping[str, Any]) -> Any:
        given = kwargs.get(name)
        return getattr(self._stock.config.get_text_config(decoder=True), name, None) if given is None else given

    def _run_own_stages(self, forward: Callable[[], Any], seen: _Seen) -> Any:
        send, receive = partial(self._send, seen), partial(self._receive, seen)
        is_first_and_more = self._own[0] == 0 and len(self._own) > 1
        side = side_inputs_of(self._cuts, self._model, self._blocks, forward) if is_first_and_more else None
        with ExitStack() as hooks:
            for name, place in self._routers.outputs if self._routers else ():
                router = self._model.get_submodule(name)
                hooks.enter_context(router.register_forward_hook(partial(_note_router, seen, place)))
            if self._routers:
                hooks.enter_context(self._stock.base_model.register_forward_hook(partial(_with_all_routers, seen)))
            hooks.enter_context(through_stages(self._cuts, self._own, self._model, self._blocks, send, receive, side))
            first = self._model.get_submodule(self._blocks[0])
            hooks.enter_context(first.register_forward_pre_hook(partial(self._note_inputs, seen), with_kwargs=True))
            return until_the_end(forward)

    def _note_inputs(self, seen: _Seen, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The model may have made the cache itself. Nothing has been sent yet, so all ranks can still refuse."""
        hidden = tensors_in((args, kwargs))[0]
        is_stack_of_streams = hidden.ndim > 3 and hidden.shape[1:3] == seen.ids_shape
        seen.hidden = hidden[0] if is_stack_of_streams and hidden.shape[:2] != seen.ids_shape else hidden
        seen.cache = next((each for each in (*args, *kwargs.values()) if isinstance(each, Cache)), None)
        if seen.cache is not None:
            check_cache(seen.cache, len(self._blocks), {i for each in self._cuts.shared_entries for i in each.readers})
        elif seen.wants_cache:
            raise UnknownCacheError(f"the state of {type(self._stock).__name__}")

    def _send(self, seen: _Seen, to_stage: int, carried: Carried) -> None:
        router_logits = torch.stack(seen.router_logits) if seen.router_logits else None
        self._wires.send(self._cuts.stages[to_stage].rank, [*carried, router_logits]).wait()

    def _receive(self, seen: _Seen, from_stage: int) -> Carried:
        message = self._wires.receive(self._cuts.stages[from_stage].rank)
        message.arrival.wait()
        *carried, router_logits = message.tensors
        seen.router_logits = [] if router_logits is None else list(router_logits)
        return carried

    def _from_last_stage(self, output: Any, cache: Cache | None) -> Any:
        """With this rank's own cache."""
        source, device = self._cuts.stages[-1].rank, get_platform().device
        outline: list[Any] = [None]
        if self._wires.rank == source:
            outline = [(type(output), {name: _outline(name, value, cache) for name, value in output.items()})]
        host = sendable(torch.empty(0, device="cpu"), self._group).device
        dist.broadcast_object_list(outline, group=self._group, group_src=source, device=host)
        kind, outlines = outline[0]
        fields = {}
        for name, each in outlines.items():
            if each is None:  # such as a state for each block, of which the last rank has only its own right
                raise ConfigError(f"A pipeline cannot put together the {name} of this model. Use parallel.pp=1.")
            if each is Cache:
                fields[name] = cache
                continue
            is_source = self._wires.rank == source
            fields[name] = output[name] if is_source else map_tensors(partial(torch.empty_like, device=device), each)
            for tensor in tensors_in(fields[name]):
                broadcast_over(tensor, [self._group], source)
        return kind(**fields)


def _outline(name: str, value: Any, cache: Cache | None) -> Any:
    if isinstance(value, Tensor) or name == "router_logits":
        return map_tensors(partial(torch.empty_like, device="meta"), value)
    return Cache if value is cache else None


def _note_router(seen: _Seen, place: int, _router: nn.Module, _args: Any, output: Any) -> None:
    seen.router_logits.append(tensors_in(output)[place])


def _with_all_routers(seen: _Seen, _decoder: nn.Module, _args: Any, output: Any) -> None:
    """So that the model's own balance loss counts those of earlier stages too."""
    if output.router_logits is not None:
        output.router_logits = tuple(seen.router_logits)


def _refuse_backward(_gradient: Tensor) -> NoReturn:
    raise ConfigError(
        "Under parallel.pp, calling the model gives no gradients. "
        "Use forward_backward, with an Objective for a loss of your own."
    )
