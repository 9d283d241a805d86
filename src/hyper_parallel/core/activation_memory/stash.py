"""One storage on its way to the host and back."""

from collections.abc import Sequence
from weakref import ref

import torch
from torch import Tensor

from hyper_parallel.core.activation_memory.saved import Kept, changed_in_place
from hyper_parallel.core.buffers import BufferPool
from hyper_parallel.core.host_copies import Copies
from hyper_parallel.platform import Platform

# Pages are powers of two, which the pinned allocator does not round up, and serve again for any length of row.
_PAGE_BYTES = 2**24


class Stash:
    """Only the saved views of the storage own it, so it holds nothing once autograd has dropped them."""

    def __init__(self, tensor: Tensor, platform: Platform) -> None:
        storage = tensor.untyped_storage()
        self.source, self.nbytes, self.platform = ref(storage), storage.nbytes(), platform
        self.on_device: Tensor | None = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        self.pages: list[Tensor] = []
        self.has_changed = False
        self.copies: Copies | None = None
        self._device = tensor.device
        self._witness: Kept | None = Kept(tensor)  # for as long as the original bytes are in use

    def release(self) -> None:
        """Let go of the device's bytes, if they have been sent and backward has not asked for them."""
        if self._witness is not None and self.pages:
            self._settle()
            self.has_changed, self._witness, self.on_device = self._witness.has_changed, None, None

    def arrived(self) -> Tensor:
        """The bytes on the device, ready for compute."""
        fetch([self])
        self._settle()
        self.pages = []
        if self._witness is not None:
            self.has_changed = self._witness.has_changed
        assert self.on_device is not None
        return self.on_device

    def allocate(self) -> Tensor:
        self.on_device = torch.empty(self.nbytes, dtype=torch.uint8, device=self._device)
        return self.on_device

    def _settle(self) -> None:
        if self.copies is not None:
            self.copies.wait()
            self.copies = None


class Swapped:
    """A saved tensor, as a view of a stash."""

    def __init__(self, tensor: Tensor, stash: Stash) -> None:
        self._stash, self._dtype = stash, tensor.dtype
        self._offset, self._shape, self._stride = tensor.storage_offset(), tensor.shape, tensor.stride()

    def unpack(self) -> Tensor:
        data = self._stash.arrived()
        if self._stash.has_changed:
            raise changed_in_place(self._shape)
        return data.new_empty(0, dtype=self._dtype).set_(
            data.untyped_storage(), self._offset, self._shape, self._stride
        )


def send(stashes: Sequence[Stash], pool: BufferPool) -> None:
    """Start copying `stashes` to the host, as one group."""
    on_device: list[Tensor] = []
    for stash in stashes:
        assert stash.on_device is not None
        pieces = stash.on_device.split(_PAGE_BYTES)
        stash.pages = [pool.empty(1 << (len(piece) - 1).bit_length(), torch.uint8)[: len(piece)] for piece in pieces]
        on_device += pieces
    _start(stashes, [page for stash in stashes for page in stash.pages], on_device)


def fetch(stashes: Sequence[Stash]) -> None:
    """Start copying back, as one group, those of `stashes` that are only on the host."""
    away = [stash for stash in stashes if stash.on_device is None]
    on_device = [piece for stash in away for piece in stash.allocate().split(_PAGE_BYTES)]
    _start(away, on_device, [page for stash in away for page in stash.pages])


def _start(stashes: Sequence[Stash], targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if stashes:
        copies = Copies(stashes[0].platform, targets, sources)
        for stash in stashes:
            stash.copies = copies
