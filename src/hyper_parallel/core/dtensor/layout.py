"""Which part of the stock tensor a rank holds. Loading, initialising, clipping, Muon and export read only this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel.core.communication.collectives import groups_of, reduce_over, sendable
from hyper_parallel.core.dtensor.split import Share, Split, Staging, chunk_range
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.errors import ConfigError

Item = TypeVar("Item")
Region = tuple[slice, ...]

_LAYOUT_ATTRIBUTE = "_hyper_parallel_layout"


class Sliceable(Protocol):
    """A tensor, or something that reads regions of one on demand."""

    def __getitem__(self, region: Region, /) -> Tensor: ...


@dataclass(frozen=True)
class Box:
    """A block of the stock tensor, and its place in the local one."""

    size: tuple[int, ...]
    stock_start: tuple[int, ...]
    local_start: tuple[int, ...]
    is_primary: bool = True
    """False for a copy of values that another rank of `split_over` answers for."""

    @property
    def in_stock(self) -> Region:
        return self._region(self.stock_start)

    @property
    def in_local(self) -> Region:
        return self._region(self.local_start)

    def _region(self, starts: tuple[int, ...]) -> Region:
        return tuple(slice(start, start + size) for start, size in zip(starts, self.size, strict=True))


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    """Of the stock tensor."""
    boxes: tuple[Box, ...]
    """What this rank holds. There may be none."""
    split_over: tuple[ProcessGroup, ...] = ()
    """Groups whose ranks hold different boxes, which together make the stock tensor."""
    copied_over: tuple[ProcessGroup, ...] = ()
    """Groups whose ranks hold the same boxes."""
    summed_over: tuple[ProcessGroup, ...] = ()
    """Groups whose ranks each add a part of the gradient."""
    staging: Staging | None = None
    """In a pipeline. Its `holders` are among `copied_over`, and its other ranks do not have this tensor at all."""

    @torch.no_grad()
    def take(self, stock: Sliceable, local: Tensor) -> None:
        """Copy this rank's boxes of `stock` to `local`."""
        for box in self.boxes:
            local[box.in_local].copy_(stock[box.in_stock])

    @torch.no_grad()
    def assemble(self, local: Tensor, owner: int | None = None) -> Tensor:
        """The stock tensor, from all ranks' `local`.

        With an `owner`, the result is complete only where that is the rank in the last group of `split_over`.
        """
        stock = local.new_zeros(self.shape)
        for box in self.boxes:
            if box.is_primary:
                stock[box.in_stock].copy_(local[box.in_local])
        if not self.split_over or not stock.numel():
            return stock
        *outer, last = self.split_over
        stock = sendable(stock, last)
        as_bytes = stock.view(-1).view(torch.uint8)  # adding zeros to bytes keeps every bit, of any type
        reduce_over(as_bytes, self.split_over if owner is None else outer)
        if owner is not None:
            dist.reduce(as_bytes, group=last, group_dst=owner)
        return stock

    def primary_parts(self, local: Tensor) -> list[Tensor]:
        """Views of `local` that, over all ranks of `split_over`, hold each value of the stock tensor once."""
        if all(box.is_primary for box in self.boxes):
            return [local]
        return [local[box.in_local] for box in self.boxes if box.is_primary]

    def within(self, share: Share) -> "Layout":
        """For the layout of a rank's `share`: the layout in the tensor that it is a share of."""
        layout = self if share.expert_split is None else self._within(share.expert_split, share.mesh.get_group(1))
        if share.is_summed:
            layout = replace(layout, summed_over=(share.group, *layout.summed_over))
        if share.split is not None:
            return layout._within(share.split, share.group)
        return replace(layout, copied_over=(*groups_of(share.mesh, [0]), *layout.copied_over))

    def staged(self, staging: Staging) -> "Layout":
        holders = () if staging.holders is None else (staging.holders,)
        return replace(
            self, copied_over=(*holders, *self.copied_over), summed_over=(*holders, *self.summed_over), staging=staging
        )

    def _within(self, split: Split, group: ProcessGroup) -> "Layout":
        dim, boxes = split.dim, []
        for box in self.boxes:
            for piece in split.pieces(group.rank()):
                start = max(box.stock_start[dim], piece.local_start)
                size = min(box.stock_start[dim] + box.size[dim], piece.local_start + piece.size) - start
                in_stock = replaced(box.stock_start, dim, piece.stock_start + start - piece.local_start)
                in_local = replaced(box.local_start, dim, box.local_start[dim] + start - box.stock_start[dim])
                if size > 0:
                    boxes.append(Box(replaced(box.size, dim, size), in_stock, in_local, piece.is_primary))
        shape = replaced(self.shape, dim, split.length)
        return replace(self, shape=shape, boxes=tuple(boxes), split_over=(group, *self.split_over))

    def attach_to(self, param: Tensor) -> None:
        setattr(param, _LAYOUT_ATTRIBUTE, self)


def replaced(items: Sequence[Item], index: int, item: Item) -> tuple[Item, ...]:
    changed = list(items)
    changed[index] = item
    return tuple(changed)


def assemble(tensor: Tensor, owner: int | None = None) -> Tensor:
    """The stock tensor that a parameter is a part of. Call it on every rank."""
    return layout_of(tensor).assemble(local_of(tensor), owner)


def is_sharded_by_us(param: Tensor) -> bool:
    return isinstance(param, DTensor) and hasattr(param, _LAYOUT_ATTRIBUTE)


def placed_gradient(param: Tensor) -> Tensor | None:
    """torch's styles leave some gradients as a partial sum, or whole. Those are placed like their parameter first."""
    if isinstance(param, DTensor) and isinstance(param.grad, DTensor) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return param.grad


def layout_of(tensor: Tensor, axes: Sequence[int] | None = None) -> Layout:
    """The layout of a parameter, and so of its gradient and optimizer state. A plain tensor is whole.

    With `axes`, the mesh's others are left out.
    """
    if attached := getattr(tensor, _LAYOUT_ATTRIBUTE, None):
        return attached
    size, start = list(tensor.shape), [0] * tensor.ndim
    if not isinstance(tensor, DTensor):
        return Layout(tuple(size), (Box(tuple(size), tuple(start), tuple(start)),))
    mesh, split_axes, copied_axes = tensor.device_mesh, [], []
    for axis in range(mesh.ndim) if axes is None else axes:
        placement = tensor.placements[axis]
        if type(placement) is Shard:
            offset, size[placement.dim] = chunk_range(size[placement.dim], mesh.size(axis), mesh.get_local_rank(axis))
            start[placement.dim] += offset
            split_axes.append(axis)
        elif isinstance(placement, Replicate):
            copied_axes.append(axis)
        else:
            raise ConfigError(f"A tensor placed as {placement} has no layout. Redistribute it to Shard or Replicate.")
    boxes = (Box(tuple(size), tuple(start), (0,) * tensor.ndim),) if local_of(tensor).numel() else ()
    return Layout(
        tuple(tensor.shape), boxes, groups_of(mesh, split_axes), groups_of(mesh, copied_axes), groups_of(mesh, axes)
    )
