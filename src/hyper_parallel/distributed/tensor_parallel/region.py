"""A region, as data."""

from dataclasses import dataclass, field
from typing import Literal

from hyper_parallel.core.dtensor.split import Split

Kind = Literal["attention", "mlp", "experts", "embedding", "head", "column", "row"]


@dataclass(frozen=True)
class Region:
    """Names are relative to the module that owns the region, and the empty name is that module.

    `column` and `head` are one layer whose output is gathered, and `row` is one that takes its part of its input.
    """

    kind: Kind
    splits: dict[str, Split]
    """By parameter."""
    entries: tuple[str, ...] = ("",)
    """The modules whose inputs enter the region. The gradients of those are summed over the ranks."""
    exit: str = ""
    """The module whose output is summed over the ranks."""
    partial: tuple[str, ...] = ()
    """Whole parameters that are used inside, so that their gradients are summed over the ranks."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Attributes that count heads or features, with their values for one rank."""
    wide_norms: dict[str, Split] = field(default_factory=dict)
    """Norms that need the features of all ranks."""
    ends_at_exit: bool = False
    """Whether the owner returns the exit's output as it is."""


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".strip(".")
