"""Calling a stock model's own forward."""

from typing import Any

from torch import nn


def run_model(model: nn.Module, **inputs: Any) -> Any:
    return model(**{"use_cache": False, "return_dict": True} | inputs)
