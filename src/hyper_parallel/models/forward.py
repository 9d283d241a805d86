"""Calling a stock model's own forward, with a layer taken over if need be."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def run_model(model: nn.Module, **inputs: Any) -> Any:
    return model(**{"use_cache": False, "return_dict": True} | inputs)


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """On this instance alone, and only for the duration."""
    previous = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if previous is not None:
            vars(module)["forward"] = previous
