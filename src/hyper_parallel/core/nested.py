"""Tensors inside the arguments and results of modules."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` to each tensor in nested tuples, lists, dicts and dataclasses.

    A container in which nothing changes is returned as it is, since modules may write to the ones they are given.
    """
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, dict):
        return _with_changes(value, dict(value), change, type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _with_changes(value, fields, change, object.__setattr__)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _with_changes(
    container: Any, entries: dict[Any, Any], change: Callable[[Tensor], Tensor], assign: Callable[..., None]
) -> Any:
    result = container
    for key, old in entries.items():
        new = map_tensors(change, old)
        if new is not old:
            if result is container:
                result = copy.copy(container)
            assign(result, key, new)
    return result
