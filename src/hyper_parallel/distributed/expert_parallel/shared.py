"""Moving the call of a layer's shared experts into the time when its tokens travel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.nested import tensors_in
from hyper_parallel.core.wrap import Forward, Order, wrap
from hyper_parallel.distributed.tensor_parallel.dataflow import Dataflow
from hyper_parallel.models.analysis.projections import as_projection, find_projections
from hyper_parallel.models.analysis.proxy import is_same


@dataclass(frozen=True)
class SharedExperts:
    name: str
    runs_first: bool
    """Whether the model calls them before the routed experts."""


def find_shared_experts(flow: Dataflow, routed: str) -> SharedExperts | None:
    """A sibling of the `routed` experts that maps their parent's input to an output which they do not need."""
    parent, order = routed.rpartition(".")[0], list(flow.calls)
    if parent in flow.proxy.blocks or len(flow.calls.get(parent, ())) != 1:
        return None
    hidden = flow.calls[parent][0].hidden
    for own, module in flow.proxy.model.get_submodule(parent).named_children():
        name = f"{parent}.{own}"
        is_network = name != routed and not as_projection(module) and any(find_projections(module))
        if is_network and len(flow.calls.get(name, ())) == 1:
            call, runs_first = flow.calls[name][0], order.index(name) < order.index(routed)
            is_plain = len(call.args) == 1 and not call.kwargs and isinstance(call.output, Tensor)
            if is_plain and _is_alias(call.hidden, hidden) and call.output.shape == call.hidden.shape:
                return SharedExperts(name, runs_first) if not runs_first or _can_wait(flow, name, routed) else None
    return None


class Overlap:
    """Runs `shared` at `now`, wherever `parent` calls it."""

    def __init__(self, parent: nn.Module, shared: nn.Module, runs_first: bool) -> None:
        self._shared, self._runs_first = shared, runs_first
        self._input: Tensor | None = None
        self._output: Tensor | None = None
        self._wrapped = wrap(shared, self._promise if runs_first else self._collect, Order.PARALLEL)
        if not runs_first:
            # Not a hook, which a recomputation of `parent` would leave out.
            wrap(parent, self._run_parent, Order.PARALLEL)

    def now(self) -> None:
        if self._input is None:
            return
        if self._runs_first:
            assert self._output is not None
            promised, hidden, self._output, self._input = self._output, self._input, None, None
            promised.copy_(self._wrapped.__wrapped__(hidden))
        else:
            self._output = self._shared(self._input)

    @torch.compiler.disable
    def _promise(self, forward: Forward, hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled(hidden.device.type):  # then the result's type is not known yet
            self._input = None
            return forward(hidden)
        self._input, self._output = hidden, torch.empty_like(hidden)
        return self._output

    def _run_parent(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._begin(tensors_in((args, kwargs))[0])
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _begin(self, hidden: Tensor) -> None:
        self._input, self._output = hidden, None

    @torch.compiler.disable
    def _collect(self, forward: Forward, hidden: Tensor) -> Tensor:
        if self._input is None or self._output is None:
            return forward(hidden)
        given, output, self._input, self._output = self._input, self._output, None, None
        return output.view_as(hidden) if _is_alias(hidden, given) else forward(hidden)


def _is_alias(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.data_ptr(), tensor.numel(), tensor.size(-1)) == (other.data_ptr(), other.numel(), other.size(-1))


@torch.no_grad()
def _can_wait(flow: Dataflow, name: str, routed: str) -> bool:
    """Whether nothing reads the output of `name` before the `routed` experts run."""
    model, parent = flow.proxy.model, name.rpartition(".")[0]
    call, real = flow.calls[parent][0], flow.calls[name][0].output
    promised = torch.full_like(real, torch.nan)

    def fulfil(*_: Any) -> None:
        promised.copy_(real)

    with (
        wrap(model.get_submodule(name), lambda *_: promised, Order.STEP),
        model.get_submodule(routed).register_forward_hook(fulfil),
    ):
        output = model.get_submodule(parent)(*call.args, **call.kwargs)
    return is_same(tensors_in(output)[0], tensors_in(call.output)[0])
