"""Flat buffers that are reused from step to step."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from hyper_parallel.core.torch_private import is_sole_owner


class BufferPool:
    """Hands out a buffer again once no tensor refers to it, so nobody has to give one back.

    Accelerators and pinned memory have caching allocators that do just this. Large host tensors go
    back to the kernel when freed, and come back page by page at several times the cost of a copy.
    """

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self._device, self._pinned = device, pinned
        self._buffers: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self._device.type != "cpu" or self._pinned:
            return torch.empty(numel, dtype=dtype, device=self._device, pin_memory=self._pinned)
        same_size = self._buffers[numel * dtype.itemsize]
        free = next(filter(is_sole_owner, same_size), None)
        if free is None:
            with torch.inference_mode(False):
                free = torch.zeros(numel * dtype.itemsize, dtype=torch.uint8, device=self._device)
            same_size.append(free)
        return free[:].view(dtype)

    def empty_like(self, flat: Tensor) -> Tensor:
        return self.empty(flat.numel(), flat.dtype)


def aligned_offsets(sizes: Iterable[int], alignment: int) -> list[int]:
    """Where each of `sizes` starts when laid end to end, and last where they end."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // alignment) * alignment)
    return offsets


def alias_of(tensor: Tensor) -> Tensor:
    """The same memory under a version counter of its own: autograd does not see writes through the other."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def with_own_storage(view: Tensor) -> Tensor:
    """The same memory as a storage that holds only this contiguous `view`, and keeps the buffer alive.

    Saving or copying a tensor takes its whole storage, and fails for a `DTensor` that does not start it.
    """
    if not view.numel():
        return torch.empty_like(view)
    start = int(view.storage_offset()) * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())
