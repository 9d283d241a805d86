"""Tensors that are split between ranks before they are sharded, in ways that `Shard` may not describe."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

_SHARE_ATTRIBUTE = "_hyper_parallel_share"
_STAGING_ATTRIBUTE = "_hyper_parallel_staging"


def chunk_range(length: int, parts: int, index: int) -> tuple[int, int]:
    """Start and size of a part, cut as `torch.chunk` and `Shard` cut: the last ones may be short or empty."""
    full_size = -(-length // parts)
    start = min(index * full_size, length)
    return start, min(full_size, length - start)


class SplitRange(NamedTuple):
    stock_start: int
    local_start: int
    size: int
    is_primary: bool
    """Whether no lower rank holds it too."""


@dataclass(frozen=True)
class Split:
    """Each rank holds some `(start, size)` ranges of dimension `dim`, end to end.

    A fused projection gives a rank one range for each of its parts. Ranks that share a KV head hold the same range.
    """

    dim: int
    ranges: tuple[tuple[tuple[int, int], ...], ...]

    @classmethod
    def in_chunks(cls, dim: int, length: int, ranks: int) -> Self:
        return cls(dim, tuple((chunk_range(length, ranks, rank),) for rank in range(ranks)))

    @classmethod
    def of_masks(cls, dim: int, masks: Tensor) -> Self:
        """From `masks[rank, index]`, which says whether the rank holds that index."""
        return cls(dim, tuple(tuple(_runs(mask)) for mask in masks))

    @cached_property
    def length(self) -> int:
        return max(start + size for ranges in self.ranges for start, size in ranges)

    @property
    def is_chunked(self) -> bool:
        """Whether this is just `Shard(dim)`."""
        return self == Split.in_chunks(self.dim, self.length, len(self.ranges))

    @property
    def has_copies(self) -> bool:
        return sum(map(self.local_length, range(len(self.ranges)))) > self.length

    def local_length(self, rank: int) -> int:
        return sum(size for _, size in self.ranges[rank])

    def indices(self, rank: int) -> Tensor:
        return torch.cat([torch.arange(start, start + size, device="cpu") for start, size in self.ranges[rank]])

    def holders(self, below_rank: int | None = None) -> Tensor:
        """How many ranks hold each index."""
        counts = torch.zeros(self.length, dtype=torch.int64, device="cpu")
        for start, size in (each for ranges in self.ranges[:below_rank] for each in ranges):
            counts[start : start + size] += 1
        return counts

    def take(self, whole: Tensor, rank: int) -> Tensor:
        return torch.cat([whole.narrow(self.dim, *each) for each in self.ranges[rank]], self.dim)

    def pieces(self, rank: int) -> Iterator[SplitRange]:
        is_first, local_start = self.holders(below_rank=rank) == 0, 0
        for start, size in self.ranges[rank]:
            for is_primary in (True, False):
                for offset, length in _runs(is_first[start : start + size] == is_primary):
                    yield SplitRange(start + offset, local_start + offset, length, is_primary)
            local_start += size


@dataclass(frozen=True)
class Share:
    """What a parameter is of the stock one, among the ranks of the first axis of `mesh`.

    With an `expert_split`, the second axis has that. The other axes are those that it is then sharded over.
    """

    mesh: DeviceMesh
    split: Split | None = None
    has_partial_gradient: bool = False
    """For a parameter that is not split: whether each rank computes only a part of its gradient."""
    expert_split: Split | None = None

    @property
    def splits(self) -> tuple[Split | None, ...]:
        """One for each of the mesh's leading axes."""
        return (self.split,) if self.expert_split is None else (self.split, self.expert_split)

    @property
    def group(self) -> ProcessGroup:
        return self.mesh.get_group(0)

    @property
    def is_summed(self) -> bool:
        return self.has_partial_gradient or (self.split is not None and self.split.has_copies)

    def attach_to(self, param: Tensor) -> None:
        setattr(param, _SHARE_ATTRIBUTE, self)


@dataclass(frozen=True)
class Staging:
    """Where a parameter is among the ranks of a pipeline, which otherwise hold different parameters."""

    pipeline: ProcessGroup
    holders: ProcessGroup | None = None
    """The ranks of `pipeline` that hold it, if there are several."""

    @property
    def is_first_holder(self) -> bool:
        return self.holders is None or self.holders.rank() == 0

    def attach_to(self, param: Tensor) -> None:
        setattr(param, _STAGING_ATTRIBUTE, self)


def staging_of(param: Tensor) -> Staging | None:
    return getattr(param, _STAGING_ATTRIBUTE, None)


def share_of(param: Tensor) -> Share | None:
    return getattr(param, _SHARE_ATTRIBUTE, None)


def _runs(mask: Tensor) -> list[tuple[int, int]]:
    edges = torch.nn.functional.pad(mask.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    return [(start, end - start) for start, end in edges]
