"""The plan: where everything of a model lives, as plain data."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from hyper_parallel.config import MemoryConfig, Strategy
from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.distributed.activations.plan import ActivationPlan
from hyper_parallel.distributed.expert_parallel.plan import ExpertLayer
from hyper_parallel.distributed.mesh import AXES
from hyper_parallel.distributed.pipeline.plan import PipelinePlan
from hyper_parallel.distributed.recipe_spec import ModuleShardingSpec, NamedPlacement
from hyper_parallel.distributed.tensor_parallel.param_role import ParamRole
from hyper_parallel.distributed.tensor_parallel.region import Region


class PlanData(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ParameterPlan(PlanData):
    shape: tuple[int, ...]
    trainable: bool
    unit: str
    """The module whose forward gathers it; the empty name is the model itself."""
    role: ParamRole
    placements: NamedPlacement
    """Before it is sharded over the data and context ranks."""
    split: Split | None = None
    """The exact ranges behind a `Shard` on `tp`."""
    has_partial_gradient: bool = False
    """Whether it is whole on the `tp` ranks, and its gradient is summed over them."""
    expert_split: Split | None = None
    """The exact ranges behind a `Shard` on `ep`."""
    stages: tuple[int, ...] = (0,)
    """The pipeline stages that need it."""


class Plan(PlanData):
    """Made in one process, with no device, weights or process group."""

    format_version: int = 1
    architecture: str
    strategy: Strategy
    """With a number for every degree, and with `cp_mode`, `pp_chunks` and `pp_layers` chosen where they apply."""
    memory: MemoryConfig
    blocks: tuple[str, ...]
    """The modules that are sharding units of their own, in order."""
    parameters: dict[str, ParameterPlan] = {}
    modules: dict[str, ModuleShardingSpec] = {}
    """The boundaries, by module name. Parameters under none of them are replicated."""
    regions: tuple[tuple[str, Region], ...] = ()
    """What the `tp` ranks split, each with the name of the module that owns it."""
    whole_sequence: tuple[str, ...] = ()
    """With `sp`: the modules in the blocks that are given all tokens."""
    experts: tuple[ExpertLayer, ...] = ()
    """What the `ep` ranks split."""
    pipeline: PipelinePlan | None = None
    activations: ActivationPlan = ActivationPlan()
    notes: tuple[str, ...] = ()
    """What stays replicated although `tp` might be expected to split it, and why."""

    def to_json(self) -> str:
        return self.model_dump_json()

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.model_validate_json(text)

    @property
    def world_size(self) -> int:
        return self.strategy.fewest_ranks

    @property
    def summary(self) -> str:
        """The strategy in a few words."""
        strategy = self.strategy
        degrees = [f"{axis} {getattr(strategy, axis)}" for axis in (*AXES, "ep") if getattr(strategy, axis) > 1]
        options = (
            ["sp"] * strategy.sp + [strategy.cp_mode] * (strategy.cp > 1) + [strategy.pp_schedule] * (strategy.pp > 1)
        )
        return ", ".join([*degrees, *options, f"ZeRO level {strategy.zero}"])

    @property
    def data_ranks(self) -> int:
        """How many different parts a step's rows are dealt into."""
        return self.strategy.dp_replicate * int(self.strategy.dp_shard)

    def data_rank(self, rank: int) -> int:
        """Which of those parts `rank` runs."""
        return rank // (self.strategy.cp * self.strategy.tp) % self.data_ranks

    def chunks_of(self, rank: int) -> list[tuple[str, ...]]:
        """The blocks of each of the stages that `rank` runs, unless it has none."""
        if self.pipeline is None:
            return [self.blocks] if self.blocks else []
        own = (s for s in self.pipeline.cuts.stages if s.rank == rank // (self.world_size // self.strategy.pp))
        return [self.blocks[stage.start : stage.end] for stage in own if stage.start < stage.end]

    def blocks_of(self, rank: int) -> tuple[str, ...]:
        return tuple(block for chunk in self.chunks_of(rank) for block in chunk)

    def experts_of(self, rank: int) -> list[ExpertLayer]:
        own = tuple(f"{block}." for block in self.blocks_of(rank))
        return [layer for layer in self.experts if layer.name.startswith(own)]

    def pipeline_ranks_of(self, parameter: str) -> tuple[int, ...]:
        """Which ranks of a pipeline hold it."""
        if self.pipeline is None:
            return (0,)
        return tuple(sorted({self.pipeline.cuts.stages[stage].rank for stage in self.parameters[parameter].stages}))

    def fuses_token_split(self, owner: str, region: Region) -> bool:
        """Whether the transfers of sequence parallelism are also this region's own."""
        return owner in self.whole_sequence and region.entries == ("",) and region.ends_at_exit
