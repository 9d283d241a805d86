"""How one module is spread over the mesh axes `tp`, `cp` and `ep`: what a plan says, and what a user may override."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator
from pydantic.dataclasses import dataclass
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

MODEL_AXES = ("tp", "cp", "ep")
FIRST_TENSOR = "hidden_states"
"""The name under which a spec lists a module's first input and its first output."""


def placement_text(placement: Placement) -> str:
    return f"Shard({placement.dim})" if isinstance(placement, Shard) else f"{type(placement).__name__}()"


def _parse_placement(value: Any) -> Placement:
    if isinstance(value, Shard | Replicate | Partial):
        return value
    text = str(value).replace(" ", "").lower().removesuffix("()")
    if shard := re.fullmatch(r"shard\((?:dim=)?(-?\d+)\)", text):
        return Shard(int(shard[1]))
    if text not in ("replicate", "partial"):
        raise ValueError(f"{value!r} is no placement. Use Shard(dim), Replicate() or Partial()")
    return Replicate() if text == "replicate" else Partial()


def _name_the_tensor(value: Any) -> Any:
    is_bare = isinstance(value, Mapping) and value and set(value) <= set(MODEL_AXES)
    return {FIRST_TENSOR: value} if is_bare else value


NamedPlacement = dict[
    Literal["tp", "cp", "ep"], Annotated[Placement, PlainValidator(_parse_placement), PlainSerializer(placement_text)]
]
"""A placement for each mesh axis. An axis that is left out is replicated."""

TensorPlacements = Annotated[dict[str, NamedPlacement] | None, BeforeValidator(_name_the_tensor)]


@dataclass(config=ConfigDict(extra="forbid"))
class ModuleShardingSpec:
    """Inputs arrive as `in_src` and are computed on as `in_dst`; outputs arise as `out_src` and leave as `out_dst`."""

    params: dict[str, NamedPlacement] = Field(default_factory=dict)
    """By name within the module."""
    in_src: TensorPlacements = None
    in_dst: TensorPlacements = None
    is_boundary: bool = True
    out_src: TensorPlacements = None
    out_dst: TensorPlacements = None
