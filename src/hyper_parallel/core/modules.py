"""A tree of modules, and the dotted names in it."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".strip(".")


def enclosing(name: str, among: Container[str]) -> str | None:
    """The innermost of these modules that has `name` inside it. Its time does not grow with their number."""
    while name := name.rpartition(".")[0]:
        if name in among:
            return name
    return None


def callable_children(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Lists and dicts of modules are never called, so their members count in their place."""
    found = []
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += callable_children(child, joined(prefix, name))
        else:
            found.append((joined(prefix, name), child))
    return found


def names_by_tensor(tensors: Mapping[str, Tensor]) -> dict[Tensor, list[str]]:
    """In their order. A tied tensor has several."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return names


def has_dropout(model: nn.Module, except_in: Iterable[nn.Module] = ()) -> bool:
    """Whether training draws random numbers."""
    modules = set(model.modules()).difference(*(each.modules() for each in except_in))
    settings = ((name, value) for module in modules for name, value in vars(module).items())
    is_rate = re.compile("^p$|drop|jitter|noise").search
    return any(isinstance(value, float) and value > 0 and is_rate(name) for name, value in settings)


@contextmanager
def standing_in(model: nn.Module, calls: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Each of `calls` runs in place of the module with that name."""
    with ExitStack() as undo:
        for name, call in calls.items():
            holder, _, slot = name.rpartition(".")
            siblings, block = model.get_submodule(holder), model.get_submodule(name)
            siblings.register_module(slot, _StandIn(block, call))
            undo.callback(siblings.register_module, slot, block)
        yield


class _StandIn(nn.Module):
    """Takes a block's place in its list. The block's hooks do not run, unless `call` calls it."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.block, self._call = block, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        block = super().__getattr__("block")
        return block if name == "block" else getattr(block, name)
