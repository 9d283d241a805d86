"""Trading time for the memory of activations: recomputing them, or swapping them to the host."""

from hyper_parallel.core.activation_memory.policy import CheckpointPolicy
from hyper_parallel.core.activation_memory.recompute import checkpoint_wrapper
from hyper_parallel.core.activation_memory.swap import SwapManager, swap_wrapper

__all__ = ["CheckpointPolicy", "SwapManager", "checkpoint_wrapper", "swap_wrapper"]
