"""Each collective of a split layer, paired with the one that its backward needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core import collectives
from hyper_parallel.core.dtensor.layout import replaced

Move = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move_gradient = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move_gradient(gradient), None, None


@torch.compiler.disable
def paired(tensor: Tensor, forward: Move, backward: Move) -> Tensor:
    return _Paired.apply(tensor, forward, backward)


def enter_region(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The same on every rank, and so is its gradient once the ranks' parts of that are summed."""
    if not tensor.requires_grad:
        return tensor
    return paired(tensor, _unchanged, partial(collectives.summed, group=group))


def sum_parts(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Partial to replicated."""
    return paired(tensor, partial(collectives.summed, group=group), _unchanged)


def split_along(tensor: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Replicated to sharded. Every rank gets as much, so the last may get padding."""
    return paired(tensor, partial(_own_part, dim, group), partial(_gather, dim, tensor.size(dim), group))


def gather_along(tensor: Tensor, dim: int, length: int, group: ProcessGroup) -> Tensor:
    """Sharded to replicated, for a computation that every rank repeats."""
    padded = _padded(tensor, dim, -(-length // group.size()))
    return paired(padded, partial(_gather, dim, length, group), partial(_own_part, dim, group))


def gather_into_region(tensor: Tensor, dim: int, length: int, group: ProcessGroup) -> Tensor:
    """`gather_along` and `enter_region` in one transfer each way."""
    return paired(tensor, partial(_gather, dim, length, group), partial(_sum_own_part, dim, group))


def sum_and_split(tensor: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """`sum_parts` and `split_along` in one transfer each way."""
    return paired(tensor, partial(_sum_own_part, dim, group), partial(_gather, dim, tensor.size(dim), group))


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    missing = length - tensor.size(dim)
    return torch.cat([tensor, tensor.new_zeros(replaced(tensor.shape, dim, missing))], dim) if missing else tensor


def _by_rank(tensor: Tensor, dim: int, ranks: int) -> Tensor:
    dim %= tensor.ndim
    return _padded(tensor, dim, -(-tensor.size(dim) // ranks) * ranks).unflatten(dim, (ranks, -1)).movedim(dim, 0)


def _own_part(dim: int, group: ProcessGroup, tensor: Tensor) -> Tensor:
    return _by_rank(tensor, dim, group.size())[group.rank()].clone(memory_format=torch.contiguous_format)


def _sum_own_part(dim: int, group: ProcessGroup, tensor: Tensor) -> Tensor:
    parts = _by_rank(tensor, dim, group.size()).contiguous()
    own = torch.empty_like(parts[0])
    collectives.reduce_scatter(own.view(-1), parts.view(group.size(), -1), group).wait()
    return own


def _gather(dim: int, length: int, group: ProcessGroup, tensor: Tensor) -> Tensor:
    dim %= tensor.ndim
    parts = tensor.new_empty(group.size(), *tensor.shape)
    parts[group.rank()] = tensor
    collectives.all_gather(parts.view(group.size(), -1), group).wait()
    # Detached, because autograd forbids changing a view that a custom function returns.
    return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length).contiguous().detach()
