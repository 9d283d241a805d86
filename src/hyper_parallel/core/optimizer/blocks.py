"""The blocks of 8-bit optimizer state that a rank has a part of.

A block is 256 consecutive values of the flattened *stock* tensor, and has one scale. So no layout changes the blocks.
"""

import math

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.dtensor.layout import Layout, Sliceable
from hyper_parallel.core.dtensor.split import chunk_range

BLOCK = 256
"""Fixed by bitsandbytes' kernels."""

SCALES = "absmax"
"""The key of a state's `[2, own blocks]` scales: of both moments, for the blocks in their stock order."""


class Blocks:
    """The flattened local tensor is a row of *runs*, of `run` values each. No run leaves its block."""

    def __init__(self, layout: Layout) -> None:
        self._layout, shape, boxes = layout, layout.shape, layout.boxes
        self.count = -(-math.prod(shape) // BLOCK)
        """Of the stock tensor."""
        cut = (dim for box in boxes for dim, size in enumerate(box.size) if size != shape[dim])
        self._dim = max(cut, default=0)  # behind it, each box is as the stock tensor
        self._inner = math.prod(shape[self._dim + 1 :])
        edges = [each[self._dim] for box in boxes for each in (box.stock_start, box.size)]
        if self._dim:
            edges.append(shape[self._dim])
        self.run = math.gcd(BLOCK, *(edge * self._inner for edge in edges))

    @property
    def are_whole(self) -> bool:
        """Whether the local tensor's own blocks are those of the stock one, in order."""
        boxes = self._layout.boxes
        if all(box.size == self._layout.shape for box in boxes):
            return True
        in_order = sorted(boxes, key=lambda box: box.stock_start) == sorted(boxes, key=lambda box: box.local_start)
        return self.run == BLOCK and in_order

    def of_runs(self, device: torch.device) -> Tensor:
        """The number of each run's block in the stock tensor."""
        shape, boxes, last = self._layout.shape, self._layout.boxes, self._dim
        if not boxes:
            return torch.zeros(0, dtype=torch.int64, device=device)

        def in_runs(sizes: tuple[int, ...]) -> list[int]:
            return [*sizes[:last], sizes[last] * self._inner // self.run]

        ends = tuple(max(box.in_local[dim].stop for box in boxes) for dim in range(last + 1))
        numbers = torch.empty(in_runs(ends), dtype=torch.int64, device=device)
        steps = [*(math.prod(shape[dim + 1 :]) for dim in range(last)), self.run]
        for box in boxes:
            sizes, starts = in_runs(box.size), in_runs(box.local_start)
            places = torch.zeros((), dtype=torch.int64, device=device)
            for start, size, step in zip(in_runs(box.stock_start), sizes, steps, strict=True):
                places = places[..., None] + torch.arange(start, start + size, device=device) * step
            region = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
            numbers[region] = places // BLOCK
        return numbers.view(-1)

    def slots_of(self, of_runs: Tensor) -> Tensor:
        """The place of each run's block among this rank's. Unlike `unique`, it does not make the host wait."""
        return (of_runs.new_zeros(self.count).index_fill_(0, of_runs, 1).cumsum(0) - 1)[of_runs]

    def own(self) -> Tensor:
        """The numbers of this rank's blocks, on the host."""
        host = torch.device("cpu")
        if self.are_whole and self.run < BLOCK:
            return torch.arange(self.count, device=host)
        return self.of_runs(host).unique()

    def largest_over_ranks(self, scales: Tensor, numbers: Tensor) -> Tensor:
        """`[2, count]`, from each rank's `scales` for the blocks with those `numbers`. All that split it call this."""
        whole = scales.new_zeros(2, self.count).scatter_reduce_(1, numbers.expand(2, -1), scales, "amax")
        return reduce_over(whole, self._layout.split_over, ReduceOp.MAX)

    def part_to_save(self, scales: Tensor, device: torch.device) -> tuple[int, Tensor]:
        """The first block and the scales of an even share. A rank's own blocks may be scattered, and others' too."""
        index, ranks = 0, 1
        for group in self._layout.split_over:
            index, ranks = index * group.size() + group.rank(), ranks * group.size()
        if ranks == 1:
            return 0, scales
        start, size = chunk_range(self.count, ranks, index)
        whole = self.largest_over_ranks(scales.to(device), self.own().to(device))
        return start, whole[:, start : start + size].to("cpu", copy=True)

    def take(self, stock: Sliceable, scales: Tensor) -> None:
        """Copy this rank's blocks of the `[2, count]` in `stock` to `scales`."""
        if len(own := self.own()):
            first, last = int(own[0]), int(own[-1])
            scales.copy_(stock[slice(0, 2), slice(first, last + 1)][:, own - first])
