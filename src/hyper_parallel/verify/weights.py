"""Values that both sides of a comparison give their weights. A parameter's name is the seed of its own."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.models.building.initial_values import seed_for
from hyper_parallel.models.structure import value_head

NOISE = 0.02


def adapter_value(name: str, shape: Sequence[int]) -> Tensor | None:
    """The same on both sides, and not zero: a zero factor gives the other one no gradient."""
    return None if ".lora_" not in name or "magnitude" in name else NOISE * _normal(name, shape)


def value_head_names(model: nn.Module) -> set[str]:
    own = set() if (head := value_head(model)) is None else set(head.parameters())
    return {name for name, param in model.named_parameters() if param in own}


@torch.no_grad()
def set_trained_weights(model: nn.Module, drawn: Collection[str], drift: float, dtype: torch.dtype) -> None:
    """For a parallel model or a stock one, which computes in `dtype`.

    Args:
        drawn: The parameters that no file holds, besides adapters.
        drift: The share by which each trained weight moves, as if by earlier steps. A model that equals its reference
            has margins of 0, behind which a wrong reference could hide.
    """
    for name, param in model.named_parameters():
        layout, local = layout_of(param), local_of(param)
        if (value := adapter_value(name, layout.shape)) is not None:
            layout.take(value * math.sqrt(max(drift / NOISE, 1)), local)
        elif name in drawn:
            layout.take((NOISE * _normal(name, layout.shape)).to(dtype), local)
        elif drift and param.requires_grad:
            layout.take(1 + drift * _normal(name, layout.shape), factors := torch.ones_like(local, dtype=torch.float32))
            local.copy_((local.to(dtype) * factors).to(dtype))  # so that a master rounds to the stock model's weight


def _normal(name: str, shape: Sequence[int]) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed_for(name, 0)), device="cpu")
