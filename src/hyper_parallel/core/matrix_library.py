"""Products in fp32 on the CPU, by the library that is faster on this processor."""

from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hyper_parallel.core.torch_private import onednn_product

LEAST_WEIGHTS = 2**16
"""In a smaller matrix, the call costs more than it gains."""


def prefers_onednn() -> bool:
    """torch's default is MKL, which is tuned for Intel's processors. Nothing is timed here, so that runs repeat."""
    return _is_amd() and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def without_onednn() -> AbstractContextManager[None]:
    return torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)


@cache
def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "AuthenticAMD" in lines.read(1024)
    return False


def times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices."""
    is_large = right.numel() >= LEAST_WEIGHTS or len(left) * right.size(1) >= LEAST_WEIGHTS
    suits_onednn = is_large and _are_plain_fp32(left, right) and not torch.is_grad_enabled()
    return _product(left, right) if suits_onednn and prefers_onednn() else left @ right


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, is_transposed: bool = False) -> Tensor:
    """`weight` is `[out, in]`, or `[in, out]` if it `is_transposed`."""
    if not _are_plain_fp32(inputs, weight):
        return functional.linear(inputs, weight.T if is_transposed else weight, bias)
    rows = _Linear.apply(inputs.reshape(-1, inputs.size(-1)), weight, is_transposed)
    return (rows if bias is None else rows + bias).view(*inputs.shape[:-1], rows.size(1))


def _are_plain_fp32(*tensors: Tensor) -> bool:
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu for each in tensors)
    return is_plain and all(each.dtype == torch.float32 for each in tensors) and not torch.is_autocast_enabled("cpu")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
        ctx.is_transposed = is_transposed
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight if is_transposed else weight.T)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), d_rows, d_weight = ctx.saved_tensors, None, None
        multiply = torch.mm if torch.is_grad_enabled() else _product  # a gradient of the gradient needs autograd
        if ctx.needs_input_grad[0]:
            d_rows = multiply(d_output, weight.T if ctx.is_transposed else weight)
        if rows is not None:
            d_weight = multiply(rows.T, d_output) if ctx.is_transposed else multiply(d_output.T, rows)
        return d_rows, d_weight, None


def _product(left: Tensor, right: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # the compiler would copy every transposed weight
        return _opaque_product(left, right)
    is_dense = right.is_contiguous() or right.T.is_contiguous()  # for others oneDNN has only a slow loop
    return onednn_product(left, right) if is_dense and left.numel() and right.numel() else left @ right


_opaque_product = torch.library.custom_op("hyper_parallel::product", _product, mutates_args=())
_opaque_product.register_fake(lambda left, right: left.new_empty(left.size(0), right.size(1)))
