"""Giving a parallel model its first weights. Each rank reads, or keeps, only its own part of each."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.core.dtensor.layout import Sliceable, assemble, layout_of
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.models.building.initial_values import draw_initial_values
from hyper_parallel.models.building.lora import draw_adapters, stock_name, trained_rows
from hyper_parallel.platform import get_platform


def fill_model(
    model: nn.Module,
    source: WeightSource,
    seed: int,
    adapted_twin: nn.Module | None = None,
    adapter: Mapping[str, Tensor] | None = None,
) -> None:
    """Move `model` off the meta device. What `source` does not hold is initialised as transformers would.

    Args:
        adapted_twin: For a model with adapters, its copy from before it was made parallel.
        adapter: Stored weights, in place of those that the adapters would start with.
    """
    platform = get_platform()
    model.to_empty(device=platform.device)
    tensors = _all_tensors(model)
    canonical = {name: names[0] for names in names_by_tensor(_all_tensors(source.stock)).values() for name in names}

    # One stock tensor may be the start of several, when peft trains a copy beside the frozen original.
    canonical |= {name: name for name in source.tensors.keys() - canonical.keys()}  # codes and scales
    copies: defaultdict[str, set[Tensor]] = defaultdict(set)
    for name, tensor in tensors.items():
        if stock_name(name) in canonical:
            copies[canonical[stock_name(name)]].add(tensor)

    for name in sorted(copies.keys() & source.tensors.keys()):
        _fill(copies[name], source.tensors[name])
    missing = set(canonical.values()) - source.tensors.keys()
    for name, value in draw_initial_values(source.stock, missing, seed, platform, wanted=copies):
        _fill(copies[name], value)
    if adapted_twin is None:
        return

    def whole_weight(name: str) -> Tensor:
        return assemble(tensors[name]) if name in tensors else source.tensors[stock_name(name)].whole()

    for name, table, ids in (each for each in trained_rows(adapted_twin) if each[0] in tensors):
        if stored := source.tensors.get(canonical[table]):
            _fill({tensors[name]}, torch.cat([stored.narrow(0, each, 1).whole() for each in ids]))
        else:
            _fill({tensors[name]}, assemble(next(iter(copies[canonical[table]])))[ids])
    drawn = draw_adapters(adapted_twin, tensors, seed, platform, whole_weight)
    for name, value in drawn if adapter is None else adapter.items():
        _fill({tensors[name]} if name in tensors else set(), value)


def _all_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


@torch.no_grad()
def _fill(tensors: set[Tensor], stock: Sliceable) -> None:
    for tensor in tensors:
        layout_of(tensor).take(stock, local_of(tensor))
