"""ZeRO stages and states, under the path that HyperParallel programs import."""

from hyper_parallel.core.fully_shard.param import ParamModuleInfo
from hyper_parallel.core.fully_shard.states import FSDPSchedulerState, OptimizerLevel, ShardedState

__all__ = ["FSDPSchedulerState", "OptimizerLevel", "ParamModuleInfo", "ShardedState"]
