"""The `parallel` section: where the model lives."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hyper_parallel.config.section import Section
from hyper_parallel.config.values import Auto, NonNegativeInt, NotBoolean, Positive, PositiveInt
from hyper_parallel.errors import ConfigError


class Strategy(Section):
    """How a model is spread over ranks. ranks = dp_replicate * dp_shard * tp * cp * pp."""

    prefix = "parallel."

    dp_replicate: PositiveInt = Field(default=1, description="Copies of the sharded model.")
    dp_shard: PositiveInt | Auto = Field(default="auto", description="Ranks that share a copy. auto is all those left.")
    zero: Annotated[Literal[1, 2, 3], NotBoolean] = Field(
        default=3, description="What is sharded: 1 the optimizer's state, 2 also gradients, 3 also parameters."
    )
    tp: PositiveInt = Field(default=1, description="Ranks that split each layer's tensors.")
    sp: bool = Field(default=False, description="Also split the sequence between tensor-parallel layers.")
    cp: PositiveInt = Field(default=1, description="Ranks that split each row's tokens.")
    cp_mode: Literal["auto", "ulysses", "ring"] = Field(default="auto", description="How attention spans those ranks.")
    ep: PositiveInt = Field(default=1, description="Ranks that split the experts, out of the dp_shard * cp ranks.")
    pp: PositiveInt = Field(default=1, description="Ranks in a pipeline.")
    pp_schedule: Literal["1f1b", "gpipe", "interleaved", "zbv"] = Field(
        default="1f1b", description="The order of a pipeline's forward and backward passes."
    )
    pp_chunks: PositiveInt | Auto = Field(default="auto", description="Pipeline stages on each rank.")
    pp_layers: tuple[NonNegativeInt, ...] | Auto = Field(default="auto", description="Blocks in each stage, as a list.")
    transport: Literal["auto", "process_group", "peer_memory"] = Field(
        default="auto", description="How shards travel: by collectives, or through memory shared on one host."
    )
    plan_overrides: dict[str, Any] = Field(
        default={}, description="Module names or globs to their sharding specs. An exact name beats a glob."
    )
    timeout_s: Positive = Field(default=600.0, description="Seconds that a rank waits for the others.")

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        for key, degree in (("sp", "tp"), ("cp_mode", "cp")):
            if not self.is_default(key) and getattr(self, degree) == 1:
                raise ConfigError(f"{self.setting(key)} has no effect with {self.setting(degree)}. Change one of them.")
        return self

    @property
    def fewest_ranks(self) -> int:
        """The product of the degrees, with 1 for `auto`."""
        return self.dp_replicate * (1 if self.dp_shard == "auto" else self.dp_shard) * self.tp * self.cp * self.pp
