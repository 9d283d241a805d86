"""Tensors that are read only where they are indexed.

transformers converts some checkpoints as it loads them, for instance by stacking experts. Its converters
run on these too, so that a rank reads just the parts of the files that end up in its shard.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.layout import Region, replaced


class LazyTensor:
    """Supports the operations that only rearrange values. Any other raises `TypeError` or `AttributeError`."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, read: Callable[[Region], Tensor]) -> None:
        self.shape, self.dtype, self.ndim, self._read = torch.Size(shape), dtype, len(shape), read

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tensor.shape, tensor.dtype, tensor.__getitem__)

    def __getitem__(self, region: Region) -> Tensor:
        if not isinstance(region, tuple) or len(region) != self.ndim or not all(map(_is_range, region)):
            raise TypeError("a lazy tensor is indexed by a range in each dimension")
        return self._read(region)

    def whole(self) -> Tensor:
        return self[tuple(slice(0, size) for size in self.shape)]

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> "LazyTensor":
        return self

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        def read(region: Region) -> Tensor:
            return self[replaced(region, dim, slice(region[dim].start + start, region[dim].stop + start))]

        return LazyTensor(replaced(self.shape, dim, length), self.dtype, read)

    def transpose(self, dim0: int, dim1: int) -> "LazyTensor":
        def swapped(items: Sequence[Any]) -> tuple[Any, ...]:
            return replaced(replaced(items, dim0, items[dim1]), dim1, items[dim0])

        return LazyTensor(swapped(self.shape), self.dtype, lambda region: self[swapped(region)].transpose(dim0, dim1))

    def unsqueeze(self, dim: int) -> "LazyTensor":
        dim %= self.ndim + 1
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        return LazyTensor(shape, self.dtype, lambda region: self[*region[:dim], *region[dim + 1 :]].unsqueeze(dim))

    def squeeze(self, dim: int) -> "LazyTensor":
        dim %= self.ndim
        if self.shape[dim] != 1:
            return self
        shape = (*self.shape[:dim], *self.shape[dim + 1 :])
        return LazyTensor(
            shape, self.dtype, lambda region: self[*region[:dim], slice(0, 1), *region[dim:]].squeeze(dim)
        )

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list["LazyTensor"]:
        if isinstance(sizes, int):
            sizes = [min(sizes, self.shape[dim] - start) for start in range(0, self.shape[dim], sizes)]
        return [self.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def chunk(self, chunks: int, dim: int = 0) -> list["LazyTensor"]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazy = _LAZY_FUNCTIONS.get(function)
        return NotImplemented if lazy is None else lazy(*args, **kwargs or {})


def _concatenate(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    like = torch.cat([part.on_meta() for part in parts], dim)  # checks the shapes
    ends = list(accumulate(part.shape[dim] for part in parts))

    def read(region: Region) -> Tensor:
        pieces = []
        for part, end in zip(parts, ends, strict=True):
            start = end - part.shape[dim]
            overlap = slice(max(region[dim].start, start) - start, min(region[dim].stop, end) - start)
            if overlap.start < overlap.stop:
                pieces.append(part[replaced(region, dim, overlap)])
        return torch.cat(pieces, dim)

    return LazyTensor(like.shape, like.dtype, read)


def _stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    return _concatenate([part.unsqueeze(dim) for part in parts], dim)


def _is_range(index: object) -> bool:
    return isinstance(index, slice) and index.step is None and None not in (index.start, index.stop)


_LAZY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: _concatenate,
    torch.chunk: LazyTensor.chunk,
    torch.split: LazyTensor.split,
    torch.stack: _stack,
    torch.transpose: LazyTensor.transpose,
}
