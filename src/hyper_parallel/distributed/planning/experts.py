"""Which modules are experts, and what can run while their tokens travel."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.distributed.expert_parallel.layer import has_plain_kernel
from hyper_parallel.distributed.expert_parallel.shared import is_alias
from hyper_parallel.distributed.mesh import divisors
from hyper_parallel.distributed.plan import ExpertLayer, SharedExperts
from hyper_parallel.errors import ConfigError, one_of
from hyper_parallel.models.analysis import Dataflow, is_same
from hyper_parallel.models.projections import as_projection, find_projections, is_fused_experts, stacked_experts

_STACKS = re.compile(r"(gate_up_proj|up_proj|down_proj)(_bias)?")


def plan_experts(model: nn.Module, flow: Dataflow, ranks: int) -> tuple[ExpertLayer, ...]:
    def refuse(reason: str, way_out: str = "parallel.ep=1, and parallel.dp_shard to spread it") -> ConfigError:
        architecture = type(flow.proxy.stock).__name__
        return ConfigError(f"parallel.ep={ranks} does not work on {architecture}, because {reason}. Use {way_out}.")

    layers = []
    for name in (name for block in flow.proxy.blocks for name in _outermost(model.get_submodule(block), block)):
        module = model.get_submodule(name)
        experts = stacked_experts(module)
        count, is_adapted = len(experts.down_proj), module is not experts
        allowed = [degree for degree in divisors(count) if degree < count or not is_adapted]
        if ranks not in allowed:
            reason = f"its {count} experts cannot be dealt out evenly{', two or more to a rank' * is_adapted}"
            raise refuse(reason, f"ep={one_of(allowed)}")
        if not flow.is_self_contained(name):
            raise refuse(f"{name} does not run exactly once, with weights of its own")
        if not has_plain_kernel(experts):
            raise refuse("it asks for a special kernel for its experts", "the default experts_implementation")
        for own, param in experts.named_parameters():
            if not _STACKS.fullmatch(own) and param.ndim > 1:
                raise refuse(f"it is not known how to split {own} of {name}")
        layers.append(ExpertLayer(name, count, _splits(module, count, ranks), _find_shared_experts(flow, name)))
    if not layers:
        raise refuse("it has no experts that follow transformers' interface for them")
    return tuple(layers)


def _outermost(module: nn.Module, name: str) -> Iterator[str]:
    if is_fused_experts(stacked_experts(module)):
        yield name
        return
    for own, child in module.named_children():
        yield from _outermost(child, f"{name}.{own}")


def _splits(module: nn.Module, count: int, ranks: int) -> dict[str, Split]:
    """peft lays an adapter's first factor out expert by expert, and the columns of its second rank by rank."""
    own, splits = count // ranks, {}
    for name, param in module.named_parameters():
        if "lora_B." in name:
            starts = range(0, param.size(1), count)
            splits[name] = Split(1, tuple(tuple((at + rank * own, own) for at in starts) for rank in range(ranks)))
        elif "lora_A." in name or _STACKS.fullmatch(name.rpartition("base_layer.")[2]):
            splits[name] = Split.in_chunks(0, len(param), ranks)
    return splits


def _find_shared_experts(flow: Dataflow, routed: str) -> SharedExperts | None:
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
            if is_plain and is_alias(call.hidden, hidden) and call.output.shape == call.hidden.shape:
                return SharedExperts(name, runs_first) if not runs_first or _can_wait(flow, name, routed) else None
    return None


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
