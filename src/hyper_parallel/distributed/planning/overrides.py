"""The user's `plan_overrides`, matched to a model."""

import difflib
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from hyper_parallel.core.modules import enclosing
from hyper_parallel.distributed.recipe_spec import ModuleShardingSpec, NamedPlacement, placement_text
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.analysis import stock_name

_SPEC = TypeAdapter(ModuleShardingSpec)
_ENDS = ("in_src", "in_dst", "out_src", "out_dst")


def as_plain_data(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Checked, and with placements as text."""
    return {pattern: _SPEC.dump_python(_parse(pattern, spec), mode="json") for pattern, spec in overrides.items()}


def match_modules(model: nn.Module, overrides: Mapping[str, Any]) -> dict[str, ModuleShardingSpec]:
    """By module name. An exact name beats a glob, and a later glob an earlier one."""
    names = [name for name, _ in model.named_modules() if not re.search(r"\.(base_layer|lora_\w+)\b", name)]
    specs: dict[str, ModuleShardingSpec] = {}
    for pattern in sorted(overrides, key=lambda pattern: not re.search(r"[*?\[]", pattern)):
        matches = dict.fromkeys(n for n in names if fnmatchcase(n, pattern) or fnmatchcase(stock_name(n), pattern))
        if not matches:
            raise ConfigError(f"parallel.plan_overrides has {pattern}, which matches no module.{_hint(pattern, names)}")
        # `*` also matches dots, and a spec is for the outermost of the modules that match.
        outermost = [name for name in matches if not enclosing(name, matches)]
        specs |= dict.fromkeys(outermost, _parse(pattern, overrides[pattern]))
    return specs


def wanted_splits(model: nn.Module, specs: Mapping[str, ModuleShardingSpec]) -> dict[nn.Parameter, int | None]:
    """For each parameter that a spec names, the dimension that `tp` splits, if any. Inner modules' specs win."""
    wanted: dict[nn.Parameter, int | None] = {}
    for owner in sorted(specs, key=len):
        named = list(model.get_submodule(owner).named_parameters(remove_duplicate=False))
        params = {stock_name(f".{name}")[1:]: param for name, param in named} | dict(named)
        for name, placements in specs[owner].params.items():
            where = f"parallel.plan_overrides for {owner}"
            if name not in params:
                raise ConfigError(f"{where} names {name}, which is not a parameter of it.{_hint(name, list(params))}")
            for axis, placement in placements.items():
                ndim = params[name].ndim
                if placement != Replicate() and not (
                    axis != "cp" and isinstance(placement, Shard) and -ndim <= placement.dim < ndim
                ):
                    raise ConfigError(
                        f"{where} places {name} as {placement_text(placement)} on {axis}. "
                        f"Use Replicate(), or on tp one of Shard(0) to Shard({ndim - 1})."
                    )
            on_tp = placements.get("tp")
            wanted[params[name]] = on_tp.dim % params[name].ndim if isinstance(on_tp, Shard) else None
    return wanted


def check_ends(owner: str, asked: ModuleShardingSpec, planned: ModuleShardingSpec) -> None:
    """The placements of inputs and outputs follow from those of the parameters, so a spec can only confirm them."""
    for end in _ENDS:
        (needed,) = getattr(planned, end).values()
        for placements in (getattr(asked, end) or {}).values():
            for axis, placement in placements.items():
                if placement != needed[axis]:
                    raise ConfigError(
                        f"parallel.plan_overrides for {owner} has {end} {placement_text(placement)} on {axis}, but "
                        f"its parameters and the strategy need {placement_text(needed[axis])}. Use that, or omit it."
                    )


def check_experts(owner: str, asked: ModuleShardingSpec, planned: Mapping[str, NamedPlacement]) -> None:
    """`parallel.ep` alone decides what that axis splits, so a spec can only confirm it."""
    planned = {stock_name(f".{name}")[1:]: placements for name, placements in planned.items()} | dict(planned)
    for name, placements in asked.params.items():
        if (placement := placements.get("ep", needed := planned[name]["ep"])) != needed:
            raise ConfigError(
                f"parallel.plan_overrides for {owner} places {name} as {placement_text(placement)} on ep, but "
                f"parallel.ep makes it {placement_text(needed)}. Use that, or omit it."
            )


def _parse(pattern: str, spec: Any) -> ModuleShardingSpec:
    try:
        return _SPEC.validate_python(spec)
    except ValidationError as error:
        first = error.errors()[0]
        where, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise ConfigError(
            f"parallel.plan_overrides for {pattern} is wrong at {where or 'its top'}: {problem}. "
            "A spec looks like {params: {up_proj.weight: {tp: Shard(0)}}}."
        ) from None


def _hint(name: str, names: list[str]) -> str:
    nearest = difflib.get_close_matches(name, names, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
