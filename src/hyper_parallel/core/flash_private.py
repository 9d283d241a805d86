"""Every private name of FlashAttention 3 and 4 that this package uses.

Their public functions keep the backward inside autograd, where our operator cannot reach it. torch's
`activate_flash_attention_impl` would replace the kernel for the whole process, which then refuses dropout.
All four functions have the signatures of `varlen_attention` and its backward, and take no dropout.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

FLASH_3, FLASH_4 = "flash_attn_interface", "flash_attn.cute.interface"
_LARGEST_BLOCK = 256


def flash_3(
    operands: Sequence[Tensor],
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    _dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    options = _options(bounds, key_bounds, longest, -1 if window is None else window - 1, scale)
    output, log_sum, *_ = import_module(FLASH_3)._flash_attn_forward(*operands, causal=True, **options)
    return output, log_sum, _no_random_state(output)


def flash_3_backward(
    operands: Sequence[Tensor],
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    *_: Any,
) -> Sequence[Tensor]:
    options = _options(bounds, key_bounds, longest, -1 if window is None else window - 1, scale)
    d_query, d_key, d_value = (each.new_empty(each.shape) for each in operands[1:4])
    import_module(FLASH_3)._flash_attn_backward(
        *operands,
        dq=d_query,
        dk=d_key,
        dv=d_value,
        is_causal=True,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        **options,
    )
    return d_query, d_key, d_value


def flash_4(
    operands: Sequence[Tensor],
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    _dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    options = _options_of_4(bounds, key_bounds, longest, window, scale)
    output, log_sum, *_ = import_module(FLASH_4)._flash_attn_fwd(*operands, causal=True, return_lse=True, **options)
    return output, log_sum, _no_random_state(output)


def flash_4_backward(
    operands: Sequence[Tensor],
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    *_: Any,
) -> Sequence[Tensor]:
    options = _options_of_4(bounds, key_bounds, longest, window, scale)
    d_output, query, key, value, output, log_sum = operands
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return import_module(FLASH_4)._flash_attn_bwd(
        query, key, value, output, d_output, log_sum, causal=True, deterministic=is_deterministic, **options
    )


def _options_of_4(bounds: Tensor, key_bounds: Tensor, longest: int, window: int | None, scale: float) -> dict[str, Any]:
    """It compiles other kernels where all documents fit into one block. `longest` need only be a bound."""
    return _options(bounds, key_bounds, max(longest, _LARGEST_BLOCK + 1), None if window is None else window - 1, scale)


def _options(
    bounds: Tensor, key_bounds: Tensor, longest: int, earlier_keys: int | None, scale: float
) -> dict[str, Any]:
    return {
        "cu_seqlens_q": bounds,
        "cu_seqlens_k": key_bounds,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
        "softmax_scale": scale,
        "window_size_left": earlier_keys,
    }


def _no_random_state(output: Tensor) -> Tensor:
    return output.new_zeros(2, dtype=torch.int64)
