"""Calling a stock model's own forward."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from hyper_parallel.core.wrap import Forward, Order, wrap
from hyper_parallel.models.structure import stock_model, value_head


def run_model(model: nn.Module, **inputs: Any) -> Any:
    """A reward model stops before it pools. Its `logits` are then each token's hidden state, and last its value.

    One number a token would be too few to tell a fault from rounding, for those who measure the model.
    """
    inputs = {"use_cache": False, "return_dict": True} | inputs
    if (head := value_head(model)) is None:
        return model(**inputs)
    with wrap(stock_model(model), _until_values, Order.STEP), head.register_forward_hook(_stop):
        return model(**inputs)


class _Scored(BaseException):
    """Not an `Exception`, so that no model takes it for a failure."""


def _stop(_head: nn.Module, args: tuple[Tensor, ...], values: Tensor) -> None:
    if values.ndim == 3:  # an encoder has pooled already
        raise _Scored(torch.cat([args[0].to(values.dtype), values], -1))


def _until_values(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except _Scored as end:
        return CausalLMOutput(logits=end.args[0])
