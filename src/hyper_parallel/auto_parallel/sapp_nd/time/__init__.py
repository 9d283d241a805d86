"""How long a step takes."""

from hyper_parallel.auto_parallel.sapp_nd.time.pipeline import bubble_rate

__all__ = ["bubble_rate"]
