"""Modules whose frozen weights are quantised.

A model is planned with its weights in their stock shapes, and *marked* with their formats. Once it is split, each
becomes two plain parameters, such as `weight_codes` and `weight_scales`, and `weight` is computed from those when read.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hyper_parallel.core.dtensor.split import share_of, staging_of
from hyper_parallel.core.modules import joined
from hyper_parallel.core.products import Groups, decoded_product
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.quant.formats import PARTS, WeightFormat

_MARKS = "_hyper_parallel_formats"
_HELD = "_hyper_parallel_quantised"


def mark(model: nn.Module, name: str, format: WeightFormat) -> None:
    owner, _, slot = name.rpartition(".")
    vars(model.get_submodule(owner)).setdefault(_MARKS, {})[slot] = format


def formats_of(model: nn.Module) -> dict[str, WeightFormat]:
    """By the names that the weights have in the plan."""
    return {joined(prefix, slot): format for prefix, _, slot, format in _marked(model)}


def stored_bytes(model: nn.Module) -> int:
    """Of its frozen weights, once those that are marked are codes and scales."""
    formats, total = formats_of(model), 0
    for name, param in model.named_parameters():
        if format := formats.get(name):
            total += sum(
                math.prod(format.shape_of(part, param.shape)) * format.dtype_of(part).itemsize for part in PARTS
            )
        elif not param.requires_grad:
            total += param.nbytes
    return total


@dataclass(frozen=True)
class QuantisedWeight:
    """This rank's part of one."""

    slot: str
    format: WeightFormat
    shape: torch.Size
    dtype: torch.dtype

    def product(self, module: nn.Module, rows: Tensor, groups: Groups | None = None) -> Tensor:
        """Only codes and scales are kept for backward, which decodes them again."""
        return decoded_product(rows, partial(self.format.decode, dtype=self.dtype), groups, *self._parts(module))

    def values(self, module: nn.Module) -> Tensor:
        """Outside a forward, where a rank has only shards, they are on the meta device."""
        codes, scales = self._parts(module)
        if isinstance(codes, DTensor):
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return self.format.oriented(self.format.decode(codes, scales, self.dtype))

    def _parts(self, module: nn.Module) -> list[Tensor]:
        return [getattr(module, f"{self.slot}_{part}") for part in PARTS]


def quantised_weight(module: nn.Module, slot: str) -> QuantisedWeight | None:
    return vars(module).get(_HELD, {}).get(slot)


def holds_codes(module: nn.Module) -> bool:
    return _HELD in vars(module)


def planned_name(module: nn.Module, name: str) -> str:
    """Of the weight that this parameter of `module` is, or is a part of."""
    owner, _, slot = name.rpartition(".")
    weight = slot.rpartition("_")[0]
    return joined(owner, weight) if quantised_weight(module.get_submodule(owner), weight) else name


def scales_in(model: nn.Module) -> set[nn.Parameter]:
    return {getattr(module, f"{slot}_scales") for module in model.modules() for slot in vars(module).get(_HELD, ())}


def hold_as_codes(model: nn.Module) -> None:
    """Replace the marked weights that this rank has, which are on the meta device."""
    for prefix, module, slot, format in list(_marked(model)):
        if isinstance(weight := getattr(module, slot), nn.Parameter):  # else it is another stage's
            if (share := share_of(weight)) and share.split and not format.can_cut(share.split, weight.ndim):
                raise ConfigError(
                    f"This plan cuts {prefix}.{slot} inside its {format.name} blocks. Plan this model anew."
                )
            delattr(module, slot)
            for part in PARTS:
                like = weight.new_empty(format.shape_of(part, weight.shape), dtype=format.dtype_of(part))
                module.register_parameter(f"{slot}_{part}", param := nn.Parameter(like, requires_grad=False))
                if share:
                    replace(share, split=format.split_of(part, share.split, weight.ndim)).attach_to(param)
                if staging := staging_of(weight):
                    staging.attach_to(param)
            vars(module).setdefault(_HELD, {})[slot] = QuantisedWeight(slot, format, weight.shape, weight.dtype)
            cls: type = type(module)
            module.__class__ = _decoding(cls, slot)


def _marked(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, WeightFormat]]:
    for prefix, module in model.named_modules():
        for slot, format in vars(module).get(_MARKS, {}).items():
            yield prefix, module, slot, format


@cache
def _decoding(cls: type, slot: str) -> type[nn.Module]:
    """For the code that reads a weight itself, as DoRA and the state-space kernels do."""

    def values(module: Any) -> Tensor:
        return vars(module)[_HELD][slot].values(module)

    return type(cls.__name__, (cls,), {slot: property(values), "__module__": cls.__module__})
