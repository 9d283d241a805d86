"""torch's `DTensor`, under the path that HyperParallel programs import."""

from torch.distributed.tensor import DTensor, distribute_tensor

__all__ = ["DTensor", "distribute_tensor"]
