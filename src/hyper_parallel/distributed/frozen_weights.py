"""Frozen weights without a second copy: quantised ones stay codes, and adapters are not added into them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hyper_parallel.core.wrap import Order, Wrapper, wrap
from hyper_parallel.distributed.expert_parallel.layer import has_plain_kernel
from hyper_parallel.models.expert_adapters import adapters_by_experts, keep_apart
from hyper_parallel.models.projections import find_projections, is_fused_experts
from hyper_parallel.models.quant.held import hold_as_codes, holds_codes
from hyper_parallel.models.trained_rows import compute_rows_apart


def keep_frozen_weights_small(model: nn.Module, forward_of: Callable[[Any, int], Wrapper]) -> None:
    """Once it is split, and before it is sharded. `forward_of` gives ours for stacked experts, and their number."""
    stacked: list[Any] = list(filter(is_fused_experts, model.modules()))
    counts = {each: len(each.down_proj) for each in stacked}
    adapters = adapters_by_experts(model)
    hold_as_codes(model)
    compute_rows_apart(model)
    for _, projection in find_projections(model):
        projection.multiply_with_codes()
    for experts, count in counts.items():
        is_stock = type(experts).__module__.startswith("transformers.")  # generated code may have been edited
        if holds_codes(experts) or (experts in adapters and is_stock and has_plain_kernel(experts)):
            keep_apart(experts, adapters.get(experts, []))
            wrap(experts, forward_of(experts, count), Order.KERNEL)
