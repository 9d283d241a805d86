"""Shards in memory that the CPU ranks of one host share, so that no weight or gradient is sent."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hyper_parallel.core.buffers import aligned_offsets
from hyper_parallel.core.communication import collectives
from hyper_parallel.core.communication.collectives import Transfer
from hyper_parallel.core.fully_shard.bucket import Bucket
from hyper_parallel.core.fully_shard.param import ShardedParam
from hyper_parallel.core.fully_shard.transport.base import Transport
from hyper_parallel.core.fully_shard.transport.shared_memory import map_shared_memory
from hyper_parallel.core.torch_private import copy_each
from hyper_parallel.errors import RunError

_CACHE_LINE = 64
_FENCE_TAG = -1


class PeerMemoryTransport(Transport):
    """Parameter-major: the shards of a parameter lie end to end, so that along dimension 0 they are the parameter.

    To reduce, each rank leaves a flat shard of gradients for each peer in a mailbox, signals, and later adds up
    those left for it. Two sets of mailboxes take turns: a rank signals only after it has read the earlier set,
    so whoever has heard that signal may write there again.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        super().__init__(buckets)
        assert self.group is not None
        self._rank, self._ranks = self.group.rank(), self.group.size()
        params = [param for bucket in buckets for param in bucket.params if not param.has_gather_extension]
        largest_flat = max(bucket.flat_numel * bucket.reduce_dtype.itemsize for bucket in buckets)
        mailbox_shape = torch.Size((2, self._ranks, self._ranks - 1, aligned_offsets([largest_flat], _CACHE_LINE)[-1]))
        sizes = [param.cut.shape.numel() * param.shard.dtype.itemsize for param in params]
        *offsets, mail_offset, total = aligned_offsets([*sizes, mailbox_shape.numel()], _CACHE_LINE)

        memory = map_shared_memory(total, self.group)
        self._flat = {
            param: memory[offset : offset + size].view(param.shard.dtype)
            for param, offset, size in zip(params, offsets, sizes, strict=True)
        }
        self._mailboxes = memory[mail_offset:].view(mailbox_shape)
        self._turn = 0
        self._last_reduce = Transfer()

    def allocate(self, bucket: Bucket) -> list[Tensor]:
        return [self._shard(param, self._rank) for param in bucket.params]

    def wholes_in_place(self, bucket: Bucket) -> list[Tensor] | None:
        if all(param.cut.is_end_to_end for param in bucket.params):
            return [self._flat[param].view(param.cut.shape) for param in bucket.params]
        return None

    def gather(self, bucket: Bucket, wholes: Sequence[Tensor]) -> Transfer:
        def copy() -> None:
            for param, whole in zip(bucket.params, wholes, strict=True):
                for rank in range(self._ranks):
                    param.cut.shard_of(whole, rank).copy_(self._shard(param, rank))

        return Transfer(copy)

    def reduce(self, bucket: Bucket, gradients: Sequence[Tensor | None], flat: Tensor) -> Transfer:
        self._last_reduce.wait()
        self._turn = 1 - self._turn
        mail = self._mailboxes[self._turn, :, :, : flat.nbytes].view(flat.dtype)  # by receiver, then by distance
        _write_flat(bucket, gradients, self._rank, flat)
        for distance in range(1, self._ranks):
            receiver = (self._rank + distance) % self._ranks
            _write_flat(bucket, gradients, receiver, mail[receiver, distance - 1])

        def add_up() -> None:
            for received in mail[self._rank]:
                flat.add_(received)

        self._last_reduce = Transfer(self.signal(bucket.tag).wait, add_up)
        return self._last_reduce

    def fence(self) -> None:
        self.signal(_FENCE_TAG).wait()

    def signal(self, tag: int) -> Transfer:
        """Ends once all ranks have come this far. The process group gives it a timeout, and notices dead ranks."""
        assert self.group is not None
        extremes = torch.tensor([tag, -tag], device="cpu")

        def check() -> None:
            if extremes.tolist() != [tag, -tag]:
                raise RunError(
                    "The ranks did not run the sharded modules in the same order. "
                    "Do not shard a module that ranks call unequally on its own: leave it to the root."
                )

        return Transfer(collectives.all_reduce(extremes, self.group, ReduceOp.MAX).wait, check)

    def _shard(self, param: ShardedParam, rank: int) -> Tensor:
        return param.cut.shard_in(self._flat[param], rank * param.cut.largest_numel, rank)


def _write_flat(bucket: Bucket, gradients: Sequence[Tensor | None], rank: int, flat: Tensor) -> None:
    present = [
        (param.cut, offset, gradient)
        for param, offset, gradient in zip(bucket.params, bucket.offsets, gradients, strict=True)
        if gradient is not None
    ]
    copy_each(
        [cut.shard_in(flat, offset, rank) for cut, offset, _ in present],
        [cut.shard_of(gradient, rank) for cut, _, gradient in present],
    )
    bucket.mark_gradients(gradients, flat)
