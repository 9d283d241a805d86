"""`small_floats.decode` in one pass over the memory. It imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyper_parallel.core.kernels.small_floats import table_of

_BLOCK = 1024


def decode(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    values = codes.new_empty(*codes.shape[:-1], codes.size(-1) * 8 // bits, dtype=dtype)
    width, block_rows = values.size(-1), codes.size(-2) // scales.size(-2)
    grid = values.numel() // width, triton.cdiv(width, _BLOCK)
    tensors = codes.contiguous(), scales.contiguous(), table_of(bits, codes.device), values
    _decode[grid](*tensors, width, block_rows, width // scales.size(-1), bits, _BLOCK)
    return values


@triton.jit(do_not_specialize=["block_rows"])
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.constexpr,
    bits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    is_inside = columns < width
    byte = tl.load(codes + (row * width + columns) // (8 // bits), is_inside, 0).to(tl.int32)
    code = (byte >> (columns % (8 // bits) * bits)) & (2**bits - 1)
    scale = tl.load(scales + row // block_rows * (width // block_columns) + columns // block_columns, is_inside, 0.0)
    tl.store(values + row * width + columns, (tl.load(table + code) * scale).to(values.dtype.element_ty), is_inside)
