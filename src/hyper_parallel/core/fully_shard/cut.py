"""The geometry of cutting one tensor into shards."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.split import chunk_range


@dataclass(frozen=True)
class Cut:
    """A tensor of `shape`, cut along `dim` into `parts` shards. The last shards may be short or empty."""

    shape: torch.Size
    dim: int
    parts: int

    @cached_property
    def largest_numel(self) -> int:
        return self.shard_shape(0).numel()

    @property
    def is_end_to_end(self) -> bool:
        """Whether the shards, laid end to end, are the whole tensor."""
        return self.parts == 1 or self.dim == 0

    @property
    def is_even(self) -> bool:
        """Whether the shards are end to end, equal and not empty."""
        return self.is_end_to_end and 0 < self.shape.numel() == self.largest_numel * self.parts

    def shard_shape(self, rank: int) -> torch.Size:
        if self.parts == 1:
            return self.shape
        _, length = chunk_range(self.shape[self.dim], self.parts, rank)
        return torch.Size((*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]))

    def shard_of(self, whole: Tensor, rank: int) -> Tensor:
        if self.parts == 1:
            return whole
        return whole.narrow(self.dim, *chunk_range(self.shape[self.dim], self.parts, rank))

    def shard_in(self, flat: Tensor, offset: int, rank: int) -> Tensor:
        """A view of `flat` from `offset` on, in the shape of this rank's shard."""
        shape = self.shard_shape(rank)
        return flat[offset : offset + shape.numel()].view(shape)

    def matching_views(self, whole: Tensor, by_rank: Tensor, offset: int) -> list[tuple[Tensor, Tensor]]:
        """Pairs of views that map `whole` to the shards in `by_rank`: at most two, however many ranks there are."""
        if self.parts == 1 or not self.largest_numel:
            return [(whole, self.shard_in(by_rank[0], offset, 0))]
        full_shape = self.shard_shape(0)
        length = full_shape[self.dim]
        count, rest = divmod(self.shape[self.dim], length)
        full_shards = whole.narrow(self.dim, 0, count * length).unflatten(self.dim, (count, length))
        in_flats = by_rank[:count, offset : offset + self.largest_numel].view(count, *full_shape)
        pairs = [(full_shards.movedim(self.dim, 0), in_flats)]
        if rest:
            pairs.append((self.shard_of(whole, count), self.shard_in(by_rank[count], offset, count)))
        return pairs
