"""What each training engine does with weights and gradients, and what that costs."""

from hyper_parallel.auto_parallel.sapp_nd.engines.base import Engine
from hyper_parallel.auto_parallel.sapp_nd.engines.fsdp2 import Fsdp2
from hyper_parallel.auto_parallel.sapp_nd.engines.megatron import Megatron
from hyper_parallel.auto_parallel.sapp_nd.engines.ours import HyperParallel
from hyper_parallel.auto_parallel.sapp_nd.engines.plain import PlainTorch

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (HyperParallel, Fsdp2, Megatron, PlainTorch)}

__all__ = ["ENGINES", "Engine"]
