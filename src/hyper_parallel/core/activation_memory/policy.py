"""What a policy may decide for a tensor."""

from collections.abc import Callable
from enum import Enum, auto

from torch import Tensor

from hyper_parallel.errors import ConfigError, one_of


class CheckpointPolicy(Enum):
    MUST_SAVE = auto()
    """Keep it on the device until backward."""
    MUST_SWAP = auto()
    """Keep it on the host until backward."""
    MUST_RECOMPUTE = auto()
    """Drop it, and compute it again in backward."""


SwapPolicy = Callable[[Tensor], CheckpointPolicy]
OperatorPolicy = Callable[..., CheckpointPolicy]
"""Called as `policy(context, operator, *args, **kwargs)`, like the policies of torch's selective checkpointing."""


def checked(decision: object, wrapper: str, *allowed: CheckpointPolicy) -> CheckpointPolicy:
    if not isinstance(decision, CheckpointPolicy) or decision not in allowed:
        raise ConfigError(
            f"The policy_fn of {wrapper} returned {decision!r}. "
            f"Return {one_of(allowed)}, from hyper_parallel.core.activation_memory."
        )
    return decision
