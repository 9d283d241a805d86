"""torch's placements, under the path that HyperParallel programs import."""

from torch.distributed.tensor import Partial, Replicate, Shard

__all__ = ["Partial", "Replicate", "Shard"]
