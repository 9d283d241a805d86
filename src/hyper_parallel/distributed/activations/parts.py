"""Finding a block's attention, MLP and norms."""

import re
from collections.abc import Sequence

from torch import nn

from hyper_parallel.config.memory import BlockPart
from hyper_parallel.distributed.tensor_parallel.region import Region
from hyper_parallel.models.analysis.structure import is_norm

Parts = dict[BlockPart, tuple[str, ...]]

_REGION_KINDS: dict[str, BlockPart] = {"attention": "attention", "mlp": "mlp", "experts": "mlp"}
# For the modules in which the planner finds nothing to split, or that it cannot trace.
_CLASS_NAMES: dict[BlockPart, str] = {"attention": "Attention|Attn", "mlp": "MLP|Mlp|Mo[eE](Block)?$|FFN|FeedForward"}


def find_parts(model: nn.Module, block_name: str, regions: Sequence[tuple[str, Region]]) -> Parts:
    """Attention and MLP are whole children of the block, so an MLP of experts includes its router."""
    block = model.get_submodule(block_name)
    kinds = {name: _kind_of(child, f"{block_name}.{name}", regions) for name, child in callable_children(block)}
    return {
        "attention": tuple(name for name, kind in kinds.items() if kind == "attention"),
        "mlp": tuple(name for name, kind in kinds.items() if kind == "mlp"),
        "norm": tuple(name for name, module in block.named_modules() if name and is_norm(module)),
    }


def _kind_of(module: nn.Module, name: str, regions: Sequence[tuple[str, Region]]) -> BlockPart | None:
    inside = {_REGION_KINDS.get(region.kind) for owner, region in regions if f"{owner}.".startswith(f"{name}.")}
    if name.endswith(".self_attn") or "attention" in inside:
        return "attention"
    named = (kind for kind, pattern in _CLASS_NAMES.items() if re.search(pattern, type(module).__name__))
    return next(named, "mlp" if "mlp" in inside else None)


def callable_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Lists and dicts of modules are never called, so their members count in their place."""
    found = []
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += [(f"{name}.{inner}", member) for inner, member in callable_children(child)]
        else:
            found.append((name, child))
    return found
