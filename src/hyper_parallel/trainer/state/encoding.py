"""A callback's state as JSON, which by itself has no tuples, tensors, infinities or keys but text."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.errors import ConfigError


def encoded(value: Any, place: str) -> Any:
    """Each JSON object in the result has one key, which names what it stands for."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        items = [encoded(item, f"{place}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [[encoded(key, place), encoded(item, f"{place}[{key!r}]")] for key, item in value.items()]}
    if type(value) is Tensor:
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [dtype, list(value.shape), encoded(value.flatten().tolist(), place)]}
    raise ConfigError(
        f"{place} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Use numbers, text, small tensors, and lists, tuples or dicts of them."
    )


def decoded(value: Any) -> Any:
    match value:
        case list():
            return list(map(decoded, value))
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decoded(items))
        case {"dict": pairs}:
            return dict(decoded(pairs))
        case {"tensor": [dtype, shape, values]}:
            return torch.tensor(decoded(values), dtype=getattr(torch, dtype), device="cpu").view(shape)
    return value
