"""Taking over a model's attention, through transformers' interface for attention functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from hyper_parallel.core.attention.masks import MaskFunction
from hyper_parallel.core.attention.tiles import Kernel
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.mixers.attention import attention_functions, kernel_for, unknown_operand

_NAME = "hyper_parallel_context"
_ATTRIBUTE = "_hyper_parallel_attend"


@dataclass(frozen=True)
class Attention:
    """One call. Tensors are `[1, heads, tokens, features]`."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    mask: MaskFunction | None
    """Within one document. `None` is plain causal."""
    kernel: Kernel


@dataclass(frozen=True)
class _Mask:
    function: MaskFunction


@contextmanager
def attention_replaced(model: nn.Module, attend: Callable[[Attention], Tensor]) -> Iterator[None]:
    """For this model alone. `attend` returns the shape of the query."""
    callers = [module for module in model.modules() if "config" in vars(module)]
    for module in callers:
        vars(module)[_ATTRIBUTE] = attend
    try:
        with attention_functions(model, _NAME, _attention_function, _mask_function):
            yield
    finally:
        for module in callers:
            del vars(module)[_ATTRIBUTE]


def _mask_function(mask_function: MaskFunction = causal_mask_function, **_: Any) -> _Mask | None:
    return None if mask_function is causal_mask_function else _Mask(mask_function)


@torch.compiler.disable
def _attention_function(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return attend_with(vars(module)[_ATTRIBUTE], module, *args, **kwargs)


def attend_with(
    attend: Callable[[Attention], Tensor],
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The other arguments, and the result, are those of transformers' attention functions."""
    if unknown_operand(others) or not isinstance(attention_mask, _Mask | None):
        name, what = type(module).__name__, unknown_operand(others) or "mask"
        raise ConfigError(f"parallel.cp cannot honour the {what} that {name} gives its attention. Use parallel.cp=1.")
    kernel = kernel_for(module, query, scaling, softcap, dropout)
    call = Attention(module, query, key, value, s_aux, attention_mask.function if attention_mask else None, kernel)
    return attend(call).transpose(1, 2).contiguous(), None
