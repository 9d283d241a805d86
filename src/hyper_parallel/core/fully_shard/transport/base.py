"""What the engine asks of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.buffers import BufferPool
from hyper_parallel.core.communication import collectives
from hyper_parallel.core.communication.collectives import Transfer
from hyper_parallel.core.fully_shard.bucket import Bucket


class TransportUnavailableError(Exception):
    """Raised on every rank of the group alike."""


class Transport(ABC):
    """Stores and moves the shards of `buckets`, which are all cut over the same ranks."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.group = buckets[0].group
        self.platform = buckets[0].options.platform
        self.pool = BufferPool(self.platform.device)

    @abstractmethod
    def allocate(self, bucket: Bucket) -> list[Tensor]:
        """Storage for this rank's shards."""

    @abstractmethod
    def wholes_in_place(self, bucket: Bucket) -> list[Tensor] | None:
        """The whole parameters as views of the ranks' storage, where it has that form."""

    @abstractmethod
    def gather(self, bucket: Bucket, wholes: Sequence[Tensor]) -> Transfer:
        """Fill `wholes` from all ranks' shards. They need not have memory until the wait."""

    @abstractmethod
    def reduce(self, bucket: Bucket, gradients: Sequence[Tensor | None], flat: Tensor) -> Transfer:
        """Sum all ranks' whole `gradients` into this rank's `flat`. They may be freed as soon as this returns."""

    @abstractmethod
    def fence(self) -> None:
        """Separate the reading of shards from the writing of them. Called as a pass begins and as it ends."""

    def all_gather(self, by_rank: Tensor, group: ProcessGroup | None, tag: int) -> Transfer:
        """For what is not in the transport's storage."""
        return collectives.all_gather(by_rank, group, tag)

    def all_reduce(self, flat: Tensor, group: ProcessGroup) -> Transfer:
        """Sum `flat` over replicas, which are usually on other hosts."""
        return collectives.all_reduce(flat, group)
