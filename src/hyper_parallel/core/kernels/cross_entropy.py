"""The two passes of cross-entropy over 16-bit logits, which are widened only in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 4096, 8


def summarise(logits: Tensor, columns: Tensor, scale: float, cap: float | None) -> Tensor:
    """For each row: the largest logit, the sum of exp(logit - largest), and the logit at its column, or 0."""
    summary = logits.new_empty(3, len(logits), dtype=torch.float32)
    operands = logits, columns, *summary, logits.size(1), scale, cap or 0.0
    _summarise[(len(logits),)](*operands, cap is not None, _BLOCK, num_warps=_WARPS)
    return summary


def overwrite_with_gradient(logits: Tensor, columns: Tensor, log_sum: Tensor, scale: float, cap: float | None) -> None:
    operands = logits, columns, log_sum, logits.size(1), scale, cap or 0.0
    _overwrite[(len(logits),)](*operands, cap is not None, _BLOCK, num_warps=_WARPS)


@triton.jit
def _transformed(raw: tl.tensor, scale: float, cap: float, is_capped: tl.constexpr) -> tl.tensor:
    scaled = raw.to(tl.float32) * scale
    if is_capped:
        scaled = cap * (2 * tl.sigmoid(2 * scaled / cap) - 1)
    return scaled


@triton.jit(do_not_specialize_on_alignment=["columns", "largest", "total", "picked"])
def _summarise(
    logits: tl.tensor,
    columns: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    picked: tl.tensor,
    width: tl.constexpr,
    scale: float,
    cap: float,
    is_capped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    top, running = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, width, block):
        places = start + tl.arange(0, block)
        values = _transformed(tl.load(logits + places, places < width, 0.0), scale, cap, is_capped)
        values = tl.where(places < width, values, float("-inf"))
        higher = tl.maximum(top, tl.max(values))
        running = running * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
    column = tl.load(columns + row)
    at_column = tl.load(logits + column, (column >= 0) & (column < width), 0.0)
    tl.store(largest + row, top)
    tl.store(total + row, running)
    tl.store(picked + row, _transformed(at_column, scale, cap, is_capped))


@triton.jit(do_not_specialize_on_alignment=["columns"])
def _overwrite(
    logits: tl.tensor,
    columns: tl.tensor,
    log_sums: tl.tensor,
    width: tl.constexpr,
    scale: float,
    cap: float,
    is_capped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    column, log_sum = tl.load(columns + row), tl.load(log_sums + row)
    for start in range(0, width, block):
        places = start + tl.arange(0, block)
        values = _transformed(tl.load(logits + places, places < width, 0.0), scale, cap, is_capped)
        gradient = (tl.exp(values - log_sum) - (places == column).to(tl.float32)) * scale
        if is_capped:
            gradient *= 1 - (values / cap) * (values / cap)
        tl.store(logits + places, gradient.to(logits.dtype.element_ty), places < width)
