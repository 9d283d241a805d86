"""Each collective of a split layer, paired with the one that its backward needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.distributed.tensor_parallel.moves import all_gather, all_reduce, own_part, padded, reduce_scatter

Move = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move_gradient = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move_gradient(gradient), None, None


def paired(tensor: Tensor, forward: Move, backward: Move) -> Tensor:
    return _Paired.apply(tensor, forward, backward)


def enter_region(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The same on every rank, and so is its gradient once the ranks' parts of that are summed."""
    if not tensor.requires_grad:
        return tensor
    return paired(tensor, _unchanged, partial(all_reduce, group))


def sum_parts(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Partial to replicated."""
    return paired(tensor, partial(all_reduce, group), _unchanged)


def split_along(tensor: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Replicated to sharded. Every rank gets as much, so the last may get padding."""
    return paired(tensor, partial(own_part, dim, group), partial(all_gather, dim, tensor.size(dim), group))


def gather_along(tensor: Tensor, dim: int, length: int, group: ProcessGroup) -> Tensor:
    """Sharded to replicated, for a computation that every rank repeats."""
    equal = padded(tensor, dim, -(-length // group.size()))
    return paired(equal, partial(all_gather, dim, length, group), partial(own_part, dim, group))


def gather_into_region(tensor: Tensor, dim: int, length: int, group: ProcessGroup) -> Tensor:
    """`gather_along` and `enter_region` as an all-gather, whose backward is a reduce-scatter."""
    return paired(tensor, partial(all_gather, dim, length, group), partial(reduce_scatter, dim, group))


def sum_and_split(tensor: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """`sum_parts` and `split_along` as a reduce-scatter, whose backward is an all-gather."""
    return paired(tensor, partial(reduce_scatter, dim, group), partial(all_gather, dim, tensor.size(dim), group))


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)
