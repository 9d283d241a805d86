"""Products in fp32 on the CPU, by the library that is faster on this processor."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hyper_parallel.core.torch_private import onednn_product

LEAST_WEIGHTS = 2**16
"""In a smaller matrix, the call costs more than it gains."""


@cache
def prefers_onednn() -> bool:
    """torch's default is MKL, which is tuned for Intel's processors. Nothing is timed here, so that runs repeat."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return torch.backends.mkldnn.is_available() and "AuthenticAMD" in lines.read(1024)
    return False


def times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices."""
    is_large = right.numel() >= LEAST_WEIGHTS or len(left) * right.size(1) >= LEAST_WEIGHTS
    return _product(left, right) if is_large and _are_plain_fp32(left, right) and prefers_onednn() else left @ right


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, is_transposed: bool = False) -> Tensor:
    """`weight` is `[out, in]`, or `[in, out]` if it `is_transposed`."""
    if not _are_plain_fp32(inputs, weight):
        return functional.linear(inputs, weight.T if is_transposed else weight, bias)
    rows = _product(inputs.reshape(-1, inputs.size(-1)), weight if is_transposed else weight.T)
    return (rows if bias is None else rows + bias).view(*inputs.shape[:-1], rows.size(1))


def _are_plain_fp32(*tensors: Tensor) -> bool:
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu for each in tensors)
    return is_plain and all(each.dtype == torch.float32 for each in tensors) and not torch.is_autocast_enabled("cpu")


@torch.library.custom_op("hyper_parallel::product", mutates_args=())
def _product(left: Tensor, right: Tensor) -> Tensor:
    is_dense = right.is_contiguous() or right.T.is_contiguous()  # for others oneDNN has only a slow loop
    return onednn_product(left, right) if is_dense and left.numel() and right.numel() else left @ right


@_product.register_fake
def _(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.size(0), right.size(1))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    left, right = inputs
    ctx.is_right_transposed = not right.is_contiguous()
    ctx.save_for_backward(left if right.requires_grad else None, right if left.requires_grad else None)


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (left, right), d_left, d_right = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        d_left = _product(d_output, right.T)
    if ctx.needs_input_grad[1]:  # laid out like the weight, or autograd would copy it
        d_right = _product(d_output.T, left).T if ctx.is_right_transposed else _product(left.T, d_output)
    return d_left, d_right


_product.register_autograd(_backward, setup_context=_save)
