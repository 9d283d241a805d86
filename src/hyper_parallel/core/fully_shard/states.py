"""The engine's enumerations."""

from enum import Enum, auto


class OptimizerLevel(Enum):
    """What is sharded. The values are the ZeRO stages."""

    SHARD_OPT = 1
    """Optimizer state. Whole weights and gradients stay, and gradients are reduced once a step."""
    SHARD_OPT_GRAD = 2
    """Gradients too, reduced in each backward. Whole weights stay, and are gathered once a step."""
    SHARD_OPT_GRAD_PARAM = 3
    """Weights too, gathered for each use."""


class ShardedState(Enum):
    """Which form of a unit's parameters its modules hold."""

    SHARDED = auto()
    SHARDED_POST_FORWARD = auto()
    """Sharded, with a larger slice kept aside so that backward gathers among fewer ranks."""
    UNSHARDED = auto()


class FSDPSchedulerState(Enum):
    """The last moment of a step that a sharded module has reached."""

    PRE_FORWARD = auto()
    FORWARD = auto()
    PRE_BACKWARD = auto()
    BACKWARD = auto()
