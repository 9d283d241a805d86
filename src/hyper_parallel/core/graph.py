"""Walking autograd's graph."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node


def upstream(starts: Iterable[Node | None], stop_at: Collection[Node | None] = ()) -> set[Node]:
    """The autograd nodes that `starts` depend on, themselves included, not looking behind `stop_at`."""
    reached: set[Node] = set()
    left = list(starts)
    while left:
        node = left.pop()
        if node is not None and node not in reached:
            reached.add(node)
            if node not in stop_at:
                left += [earlier for earlier, _ in node.next_functions]
    return reached


def leaves_among(nodes: Iterable[Any]) -> set[Tensor]:
    return {node.variable for node in nodes if hasattr(node, "variable")}
