"""From the gradients of unsharded weights to the averaged gradients of shards: the reduce-scatter."""

import math
import operator
from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from hyper_parallel.core.buffers import BufferPool, with_own_storage
from hyper_parallel.core.fully_shard.bucket import Bucket
from hyper_parallel.core.fully_shard.param import ShardedParam
from hyper_parallel.core.fully_shard.shared_gradients import SharedGradients
from hyper_parallel.core.fully_shard.states import OptimizerLevel
from hyper_parallel.core.fully_shard.transport.base import Transport
from hyper_parallel.core.torch_private import add_each, local_of

Reduction = Generator[None, None, list[ShardedParam]]
"""Work in stages. Each `next` waits for the transfer under way and starts the following one. It returns the
parameters that got a gradient."""
ReduceHook = Callable[[Tensor], None]


class Gradients:
    """The gradients of one bucket of trainable parameters."""

    def __init__(self, bucket: Bucket, transport: Transport) -> None:
        self.bucket, self.transport, options = bucket, transport, bucket.options
        self.is_discarded = False
        self._host_pool = BufferPool(options.home, options.is_pinned) if options.is_offloaded else None
        self._unreduced: list[Tensor | None] = [None] * len(bucket.params)
        self._shared = SharedGradients(bucket.params, bucket.reduce_dtype, options.platform.device)
        self._replica_flat: Tensor | None = None  # reduced over the shards, but not yet over the replicas
        self._accumulators: list[Tensor] = []
        if options.zero_stage is OptimizerLevel.SHARD_OPT:
            device, dtype = options.platform.device, bucket.reduce_dtype
            self._accumulators = [torch.zeros(p.cut.shape, dtype=dtype, device=device) for p in bucket.params]

    @property
    def has_unreduced(self) -> bool:
        return any(each is not None for each in self._unreduced)

    def collect(self) -> None:
        """Take the new gradients off the unsharded weights, and add them to those not yet reduced."""
        for index, param in enumerate(self.bucket.params):
            if (new := param.take_gradient()) is None:
                continue
            if (earlier := self._unreduced[index]) is not None:
                self._unreduced[index] = earlier.to(self.bucket.reduce_dtype).add_(new)
            else:
                self._unreduced[index] = self._accumulators[index].copy_(new) if self._accumulators else new

    def fill_unused(self) -> None:
        device = self.bucket.options.platform.device
        for index, param in enumerate(self.bucket.params):
            if self._unreduced[index] is None and param.is_trainable:
                self._unreduced[index] = torch.zeros(param.cut.shape, dtype=self.bucket.compute_dtype, device=device)

    def reduce(self, over_replicas: bool, divisor: float, stages: int = 1, hook: ReduceHook | None = None) -> Reduction:
        """Sum what was collected over the ranks, divide it, and add it to the shards' `grad`."""
        bucket, transport = self.bucket, self.transport
        used = [gradient is not None for gradient in self._unreduced]
        self._shared.sum(self._unreduced)
        is_alone = bucket.group is None and not bucket.replica_groups
        if is_alone and self._host_pool is None and divisor == 1 and hook is None:
            return self._keep()
        if bucket.reduce_dtype is torch.float16 and divisor > 1:
            divisor /= self._make_room(min(divisor, bucket.mesh.size()))
        flat = transport.pool.empty(bucket.flat_numel, bucket.reduce_dtype)
        gradients, self._unreduced = self._unreduced, [None] * len(used)
        if stages == 1:
            transfers = iter([transport.reduce(bucket, gradients, flat)])
        else:
            transfers = transport.reduce_in_stages(bucket, gradients[0], flat, stages)
        del gradients
        for transfer in transfers:
            yield
            transfer.wait()

        if self._replica_flat is not None:
            flat, self._replica_flat = self._replica_flat.add_(flat), None
        if bucket.replica_groups and not over_replicas:
            self._replica_flat = flat
            return []
        for transfer in transport.sum_over_replicas(bucket, flat):
            yield
            transfer.wait()

        if divisor != 1:  # a mark that is still to be read could round to zero
            (flat if all(used) else flat[: bucket.marks_offset]).div_(divisor)
        if not all(used):  # only then need the host wait for the other ranks' marks
            used = bucket.marks_in(flat).bool().tolist()
        if hook is not None:
            hook(flat)
            if not all(used):  # it may have added the gradients of other replicas
                used = list(map(operator.or_, used, bucket.marks_in(flat).bool().tolist()))
        if flat.dtype != bucket.dtype:
            flat = transport.pool.empty(bucket.flat_numel, bucket.dtype).copy_(flat)
        if self._host_pool is not None:
            with bucket.options.platform.side_stream() as copied:
                on_host = self._host_pool.empty_like(flat).copy_(flat, non_blocking=True)
            yield
            copied.synchronize()
            flat = on_host
        if self.is_discarded:
            return []
        return self._deliver(
            [each if is_used else None for each, is_used in zip(bucket.separate_shards_in(flat), used, strict=True)]
        )

    def _make_room(self, terms: float) -> int:
        """Divide before the sum, which may not fit in fp16 where the mean does. A power of two rounds nothing."""
        room = 2 ** math.ceil(math.log2(terms))
        for gradient in self._unreduced:
            if gradient is not None:
                gradient.div_(room)
        return room

    def _keep(self) -> list[ShardedParam]:
        """Nothing travels, so what autograd made becomes the shards' `grad`."""
        gradients, self._unreduced = self._unreduced, [None] * len(self._unreduced)
        if self.bucket.reduce_dtype not in (self.bucket.dtype, self.bucket.compute_dtype):
            gradients = [None if each is None else each.to(self.bucket.reduce_dtype) for each in gradients]
        dtype, copies = self.bucket.dtype, bool(self._accumulators)
        return self._deliver(gradients, lambda gradient: with_own_storage(gradient.to(dtype, copy=copies).contiguous()))

    def _deliver(
        self, gradients: Sequence[Tensor | None], adopt: Callable[[Tensor], Tensor] | None = None
    ) -> list[ShardedParam]:
        sums, addends = [], []
        for param, gradient in zip(self.bucket.params, gradients, strict=True):
            if gradient is None:
                continue
            if param.sharded.grad is None:
                param.sharded.grad = param.as_dtensor(adopt(gradient) if adopt else gradient)
            else:
                sums.append(local_of(param.sharded.grad))
                addends.append(gradient)
        add_each(sums, addends)
        return [param for param, gradient in zip(self.bucket.params, gradients, strict=True) if gradient is not None]
