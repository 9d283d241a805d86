"""Calling a stock model's own forward, with its head taken over if need be."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def run_model(model: nn.Module, **inputs: Any) -> Any:
    return model(**{"use_cache": False, "return_dict": True} | inputs)


@contextmanager
def head_replaced(head: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """On this instance alone, and only for the duration."""
    previous = vars(head).get("forward")
    vars(head)["forward"] = forward
    try:
        yield
    finally:
        del vars(head)["forward"]
        if previous is not None:
            vars(head)["forward"] = previous
