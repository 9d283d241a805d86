"""The plan: where everything of a model lives, as plain data."""

import math

from pydantic import BaseModel, ConfigDict

from hyper_parallel.config import MemoryConfig, Strategy
from hyper_parallel.distributed.mesh import mesh_shape


class PlanData(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ParameterPlan(PlanData):
    shape: tuple[int, ...]
    trainable: bool
    unit: str
    """The module whose forward gathers it; the empty name is the model itself."""


class Plan(PlanData):
    """Made in one process, with no device, weights or process group."""

    architecture: str
    strategy: Strategy
    """With a number for every degree."""
    memory: MemoryConfig
    blocks: tuple[str, ...]
    """The modules that are sharding units of their own, in order."""
    parameters: dict[str, ParameterPlan]

    @property
    def world_size(self) -> int:
        return math.prod(mesh_shape(self.strategy))

    @property
    def data_ranks(self) -> int:
        """How many different parts a step's rows are dealt into."""
        return self.strategy.dp_replicate * int(self.strategy.dp_shard)

    def data_rank(self, rank: int) -> int:
        """Which of those parts `rank` runs."""
        return rank // (self.strategy.cp * self.strategy.tp) % self.data_ranks
