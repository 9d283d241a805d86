"""bitsandbytes' 4-bit kernels. It is imported at their first use, so plans and estimates do without it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.hub_kernels import bitsandbytes_functions

BLOCK = 64


def quantize_4bit(values: Tensor, table: str) -> tuple[Tensor, Tensor]:
    """Flat codes, and the largest magnitude in each block."""
    codes, state = require_bitsandbytes().quantize_4bit(values.contiguous(), blocksize=BLOCK, quant_type=table)
    return codes, state.absmax


@torch.library.custom_op("hyper_parallel::dequantize_4bit", mutates_args=())
def dequantize_4bit(codes: Tensor, scales: Tensor, block: int, table: str, dtype: torch.dtype) -> Tensor:
    functions = require_bitsandbytes()
    width = 2 * codes.size(-1) if 2 * codes.size(-1) % block == 0 else 2 * codes.numel()
    shape = torch.Size((2 * codes.numel() // width, width))
    state = functions.QuantState(scales.reshape(-1), shape, blocksize=block, quant_type=table, dtype=dtype)
    return functions.dequantize_4bit(codes.reshape(-1, 1), state).view(*codes.shape[:-1], -1)


@dequantize_4bit.register_fake
def _(codes: Tensor, scales: Tensor, block: int, table: str, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], 2 * codes.size(-1), dtype=dtype)


def stored_scales(state: Mapping[str, Tensor]) -> Tensor:
    """In fp32, from the tensors that a file has beside the codes. Under double quantisation they have codes too."""
    functions = require_bitsandbytes()
    found = functions.QuantState.from_dict(dict(state), torch.device("cpu"))
    if not found.nested:
        return found.absmax.float()
    return functions.dequantize_blockwise(found.absmax, found.state2) + found.offset


def stored_values(codes: Tensor, state: Mapping[str, Tensor]) -> Tensor:
    """The whole weight, in fp32."""
    functions = require_bitsandbytes()
    found = functions.QuantState.from_dict(dict(state), torch.device("cpu"))
    found.dtype = torch.float32
    return functions.dequantize_4bit(codes, found)


def require_bitsandbytes() -> Any:
    return bitsandbytes_functions("A model with 4-bit weights")
