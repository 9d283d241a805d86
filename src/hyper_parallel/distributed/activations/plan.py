"""What each block recomputes and swaps, as plain data."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict
from torch import nn

from hyper_parallel.config import MemoryConfig
from hyper_parallel.distributed.tensor_parallel.region import Region


class ActivationPlan(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def plan_activations(
    model: nn.Module, blocks: Sequence[str], regions: Sequence[tuple[str, Region]], memory: MemoryConfig
) -> ActivationPlan:
    return ActivationPlan()
