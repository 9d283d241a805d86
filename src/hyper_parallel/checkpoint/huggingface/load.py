"""Giving a parallel model its first weights. Each rank reads, or keeps, only its own part of each."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.core.dtensor.layout import Sliceable, assemble, layout_of
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.models.building.initial_values import draw_initial_values
from hyper_parallel.models.building.lora import draw_adapters, stock_name
from hyper_parallel.platform import get_platform


def fill_model(model: nn.Module, source: WeightSource, seed: int, adapted_twin: nn.Module | None = None) -> None:
    """Move `model` off the meta device. What `source` does not hold is initialised as transformers would.

    Args:
        adapted_twin: For a model with adapters, its copy from before it was made parallel.
    """
    platform = get_platform()
    model.to_empty(device=platform.device)
    tensors = _all_tensors(model)
    canonical = {name: names[0] for names in names_by_tensor(_all_tensors(source.stock)).values() for name in names}

    # One stock tensor may be the start of several, when peft trains a copy beside the frozen original.
    copies: defaultdict[str, set[Tensor]] = defaultdict(set)
    for name, tensor in tensors.items():
        if stock_name(name) in canonical:
            copies[canonical[stock_name(name)]].add(tensor)

    for name in copies.keys() & source.tensors.keys():
        _fill(copies[name], source.tensors[name])
    missing = set(canonical.values()) - source.tensors.keys()
    for name, value in draw_initial_values(source.stock, missing, seed, platform, wanted=copies):
        _fill(copies[name], value)
    if adapted_twin is not None:
        for name, value in draw_adapters(adapted_twin, tensors, seed, platform, lambda name: assemble(tensors[name])):
            _fill({tensors[name]}, value)


def _all_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


@torch.no_grad()
def _fill(tensors: set[Tensor], stock: Sliceable) -> None:
    for tensor in tensors:
        layout_of(tensor).take(stock, local_of(tensor))
