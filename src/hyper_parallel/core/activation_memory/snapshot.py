"""Values with tensors inside, kept as they were for a recomputation."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor

from hyper_parallel.core.activation_memory.saved import Held


@dataclass(frozen=True)
class _Slot:
    index: int


class HeldValue:
    """Containers and objects are copied, since a forward may write to those it is given, such as a cache of keys."""

    def __init__(self, value: Any) -> None:
        tensors: list[Tensor] = []

        def take_out(tensor: Tensor) -> _Slot:
            tensors.append(tensor)
            return _Slot(len(tensors) - 1)

        self._outline = _copied(value, Tensor, take_out, {})
        self._tensors = Held(tensors)

    def unpack(self) -> Any:
        tensors = self._tensors.unpack()
        return _copied(self._outline, _Slot, lambda slot: tensors[slot.index], {})


def _copied(value: Any, kind: type, change: Callable[[Any], Any], seen: dict[int, Any]) -> Any:
    """A copy of containers and plain objects, with each leaf of this `kind` changed. All else is shared."""
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, kind):
        return seen.setdefault(id(value), change(value))
    if isinstance(value, tuple):
        items = [_copied(item, kind, change, seen) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, list | dict) and not _is_plain_object(value):
        return value
    result = seen[id(value)] = copy.copy(value)
    if result is value:  # there is only one, as of a logger
        return value
    if isinstance(value, list | dict):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            result[key] = _copied(item, kind, change, seen)
    for name, item in getattr(value, "__dict__", {}).items():
        vars(result)[name] = _copied(item, kind, change, seen)
    return result


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all that it is, unlike a module, a function or a process group."""
    if not hasattr(value, "__dict__") or callable(value) or isinstance(value, Enum | ModuleType):
        return False
    return type(value).__new__ is object.__new__ and not hasattr(value, "__del__")
