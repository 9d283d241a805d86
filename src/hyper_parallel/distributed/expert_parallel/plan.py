"""Which modules are experts, and what can run while their tokens travel."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn

from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.distributed.expert_parallel.layer import has_plain_kernel
from hyper_parallel.distributed.expert_parallel.shared import SharedExperts, find_shared_experts
from hyper_parallel.distributed.mesh import divisors
from hyper_parallel.distributed.tensor_parallel.dataflow import Dataflow
from hyper_parallel.errors import ConfigError, one_of
from hyper_parallel.models.analysis.projections import is_fused_experts

_STACKS = re.compile(r"(gate_up_proj|up_proj|down_proj)(_bias)?")


@dataclass(frozen=True)
class ExpertLayer:
    name: str
    """Of the stacked experts, or of the adapters around them. It is a sharding unit of its own."""
    count: int
    splits: dict[str, Split]
    """Over `ep`, by the parameter's name within the module. Those not named stay with the block."""
    shared: SharedExperts | None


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
        layers.append(ExpertLayer(name, count, _splits(module, count, ranks), find_shared_experts(flow, name)))
    if not layers:
        raise refuse("it has no experts that follow transformers' interface for them")
    return tuple(layers)


def stacked_experts(module: nn.Module) -> Any:
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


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
