"""Tensors inside the arguments and results of modules."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

Argument = int | str
"""A position or a keyword, as the caller has it."""


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` to each tensor in nested tuples, lists, dicts and dataclasses.

    A container in which nothing changes is returned as it is, since modules may write to the ones they are given.
    """
    return _mapped(change, value)[0]


def merged(values: Any, changes: Any) -> Any:
    """`changes`, and at every depth the entries of `values` that they do not name."""
    if not (isinstance(values, dict) and isinstance(changes, dict)):
        return changes
    return values | {key: merged(values.get(key), value) for key, value in changes.items()}


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def with_first_tensor(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The hidden states are the first tensor among a layer's arguments, and among its results."""
    changes = iter([change])
    return map_tensors(lambda tensor: next(changes, lambda same: same)(tensor), value)


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Argument, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def with_arguments(
    changes: Mapping[Argument, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    changed = tuple(changes.get(place, each) for place, each in enumerate(args))
    return changed, {name: changes.get(name, each) for name, each in kwargs.items()}


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> tuple[Any, bool]:
    """Also whether anything has changed. Hooks in compiled blocks come here, and there `is` works on tensors alone."""
    if isinstance(value, Tensor):
        new = change(value)
        return new, new is not value
    if isinstance(value, tuple | list):
        results = [_mapped(change, item) for item in value]
        if not any(has_changed for _, has_changed in results):
            return value, False
        items, is_named_tuple = [item for item, _ in results], hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items), True
    if isinstance(value, dict):
        return _with_changes(value, dict(value), change, operator.setitem)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _with_changes(value, fields, change, object.__setattr__)
    return value, False


def _with_changes(
    container: Any, entries: dict[Any, Any], change: Callable[[Tensor], Tensor], assign: Callable[..., None]
) -> tuple[Any, bool]:
    results = {key: _mapped(change, old) for key, old in entries.items()}
    changed = {key: new for key, (new, has_changed) in results.items() if has_changed}
    if not changed:
        return container, False
    if type(container) is dict:  # what follows cannot be compiled
        return {**container, **changed}, True
    result = copy.copy(container)
    for key, new in changed.items():
        assign(result, key, new)
    return result, True
