"""`small_floats.decode` in one pass over the memory. It imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyper_parallel.core.kernels.small_floats import table_of

_TILE = 32, 128


def decode(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    values = codes.new_empty(*codes.shape[:-1], codes.size(-1) * 8 // bits, dtype=dtype)
    rows, width = values.shape[:-1].numel(), values.size(-1)
    tensors = codes.contiguous(), scales.contiguous(), table_of(bits, codes.device), values
    block = codes.size(-2) // scales.size(-2), width // scales.size(-1)
    _decode[triton.cdiv(rows, _TILE[0]), triton.cdiv(width, _TILE[1])](*tensors, rows, width, *block, bits, *_TILE)
    return values


@triton.jit(do_not_specialize=["rows", "block_rows"])
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.constexpr,
    bits: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    columns = (tl.program_id(1) * tile_columns + tl.arange(0, tile_columns))[None, :]
    is_inside = (row < rows) & (columns < width)
    byte = tl.load(codes + (row * width + columns) // (8 // bits), is_inside, 0).to(tl.int32)
    code = (byte >> (columns % (8 // bits) * bits)) & (2**bits - 1)
    scale = tl.load(scales + row // block_rows * (width // block_columns) + columns // block_columns, is_inside, 0.0)
    tl.store(values + row * width + columns, (tl.load(table + code) * scale).to(values.dtype.element_ty), is_inside)
