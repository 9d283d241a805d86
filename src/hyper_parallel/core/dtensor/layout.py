"""Which part of the stock tensor a rank holds. Loading, initialising, clipping, Muon and export read only this."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel.core.collectives import groups_of, reduce_over, sendable
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.errors import ConfigError

Region = tuple[slice, ...]


class Sliceable(Protocol):
    """A tensor, or something that reads regions of one on demand."""

    def __getitem__(self, region: Region, /) -> Tensor: ...


@dataclass(frozen=True)
class Box:
    """A block of the stock tensor, and its place in the local one."""

    size: tuple[int, ...]
    stock_start: tuple[int, ...]
    local_start: tuple[int, ...]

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


def chunk_range(length: int, parts: int, index: int) -> tuple[int, int]:
    """Start and size of a part, cut as `torch.chunk` and `Shard` cut: the last ones may be short or empty."""
    full_size = -(-length // parts)
    start = min(index * full_size, length)
    return start, min(full_size, length - start)


def layout_of(tensor: Tensor) -> Layout:
    """The layout of a parameter, and so of its gradient and optimizer state. A plain tensor is whole."""
    size, start = list(tensor.shape), [0] * tensor.ndim
    if not isinstance(tensor, DTensor):
        return Layout(tuple(size), (Box(tuple(size), tuple(start), tuple(start)),))
    mesh, split_axes, copied_axes = tensor.device_mesh, [], []
    for axis, placement in enumerate(tensor.placements):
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
        tuple(tensor.shape), boxes, groups_of(mesh, split_axes), groups_of(mesh, copied_axes), groups_of(mesh)
    )
