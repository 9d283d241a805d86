"""Adapters on stacked experts, as two thin products.

peft adds them to the whole stack in each forward. Backward keeps that sum, and computes a gradient as large.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from hyper_parallel.core.wrap import Forward, Order, wrap
from hyper_parallel.models.peft_private import first_factor_takes_last_dim

_ATTRIBUTE = "_hyper_parallel_adapters"


def adapters_by_experts(block: nn.Module) -> dict[nn.Module, list[ParamWrapper]]:
    found: dict[nn.Module, list[ParamWrapper]] = {}
    for each in block.modules():
        if isinstance(each, ParamWrapper) and each.get_param().ndim == 3:
            found.setdefault(each.get_base_layer(), []).append(each)
    return found


def keep_apart(experts: nn.Module, adapters: list[ParamWrapper]) -> None:
    """From now on, the forward of `experts` has to multiply with their `factors_of` itself."""
    for each in adapters:
        wrap(each, partial(_while_called, each, vars(experts).setdefault(_ATTRIBUTE, {})), Order.KERNEL)


@torch.compiler.disable
def _while_called(adapter: ParamWrapper, active: dict[str, Any], _stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Not for good, since peft may unload the adapter."""
    active[adapter.parameter_name] = adapter
    try:
        return adapter.base_layer(*args, **kwargs)
    finally:
        del active[adapter.parameter_name]


def factors_of(experts: nn.Module, stack: str) -> Iterator[tuple[Tensor, Tensor, float]]:
    """For each adapter that is on: `[experts, rank, inputs]`, `[experts, outputs, rank]` and their scale."""
    adapter = vars(experts).get(_ATTRIBUTE, {}).get(stack)
    if adapter is None or adapter.disable_adapters or adapter.merged:
        return
    for name in (each for each in adapter.active_adapters if each in adapter.lora_A):
        first = adapter.lora_A[name].weight.unflatten(0, (adapter.num_experts, -1))
        second = adapter.lora_B[name].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
        if first_factor_takes_last_dim(adapter) == experts.is_transposed:
            first, second = second.mT, first.mT
        yield first.contiguous(), second.contiguous(), adapter.scaling[name]
