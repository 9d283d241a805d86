"""Floats of 8 bits (E4M3) or 4 (E2M1, the low half of a byte first) with a scale for each block, in plain torch."""

from functools import cache

import torch
from torch import Tensor

E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

_TWICE_AS_WIDE = {torch.bfloat16: torch.int32, torch.float32: torch.int64}
_LOOKED_UP_AT_ONCE = 2**25


def decode(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """`codes` are bytes. The shape of `scales`, which are in fp32, gives that of the blocks."""
    if bits == 8:
        return scaled(codes.view(torch.float8_e4m3fn).to(dtype), scales)
    pairs = _pairs(codes.device, dtype)
    values = pairs.new_empty(codes.numel())
    for own, into in zip(codes.flatten().split(_LOOKED_UP_AT_ONCE), values.split(_LOOKED_UP_AT_ONCE), strict=True):
        torch.index_select(pairs, 0, own.int(), out=into)
    return scaled(values.view(dtype).view(*codes.shape[:-1], -1), scales)


def scaled(values: Tensor, scales: Tensor) -> Tensor:
    """In place, each block of the last two dimensions by its scale."""
    values.unflatten(-1, (scales.size(-1), -1)).unflatten(-3, (scales.size(-2), -1)).mul_(scales[..., None, :, None])
    return values


@cache
def table_of(bits: int, device: torch.device) -> Tensor:
    """What each code stands for, in fp32."""
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    on_host = every_byte.view(torch.float8_e4m3fn).float() if bits == 8 else torch.tensor(E2M1, device="cpu")
    return on_host.to(device)


@cache
def _pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Both values of each byte as one integer, so that one lookup gives them."""
    pairs = torch.tensor([(low, high) for high in E2M1 for low in E2M1], dtype=dtype, device="cpu")
    return pairs.view(_TWICE_AS_WIDE[dtype]).flatten().to(device)
