"""A run's objective, which its config names or its script gives."""

from collections.abc import Sequence
from inspect import getmembers_static
from pathlib import Path
from typing import Any

from hyper_parallel.config import ObjectiveConfig, RunConfig, load_config
from hyper_parallel.config.objective import FORMULA_KEYS
from hyper_parallel.errors import ConfigError
from hyper_parallel.objectives import CrossEntropy, Objective, objective_for
from hyper_parallel.objectives.base import check_declarations
from hyper_parallel.objectives.built_in import BuiltIn


def config_for(given: Objective | None, config: RunConfig | str | Path | None, overrides: Sequence[str]) -> RunConfig:
    """One of our objectives counts as its section would. Any that is `given` gets its frozen models from there."""
    if given is None:
        return load_config(config, overrides)
    check_declarations(given)
    name = _section_name(given)
    config = load_config(config, overrides, objective_name=name)
    section = config.objective
    if section.name != name:
        raise ConfigError(f"The run was given an objective, but has {section.setting('name')} too. Drop one.")
    keys = {key: getattr(given, key) for key in FORMULA_KEYS.get(name, ())}
    for key in (key for key, own in keys.items() if not section.is_default(key) and getattr(section, key) != own):
        raise ConfigError(
            f"The run was given an objective with {key}={keys[key]}, but has {section.setting(key)} too. Drop one."
        )
    if "loss_type" in keys and keys["loss_type"] == section.loss_types:
        del keys["loss_type"]
    return config.model_copy(update={"objective": ObjectiveConfig(**dict(section) | keys)})


def named_objective(config: RunConfig, given: Objective | None) -> tuple[Objective, str]:
    """The name is what a resume compares."""
    objective = objective_for(config.objective) if given is None else given
    if type(objective) is CrossEntropy or (_is_ours(objective) and config.objective.is_built_in):
        return objective, config.objective.name
    own = [(key, value) for key, value in getmembers_static(objective) if key[0] != "_" and not hasattr(Objective, key)]
    plain = ", ".join(f"{key}={value!r}" for key, value in own if _is_plain(value))
    return objective, f"{config.objective.name if given is None else type(given).__qualname__}({plain})"


def _section_name(given: Objective) -> str:
    """`sft` stands for any objective that needs no other key."""
    if isinstance(given, BuiltIn) and _is_ours(given):
        return given.name
    needs_keys = {"reference_logprobs", "divergence"} & set(given.needs)
    return f"{type(given).__module__}:{type(given).__name__}" if needs_keys else "sft"


def _is_ours(objective: Objective) -> bool:
    """And no subclass."""
    return type(objective).__module__.startswith("hyper_parallel.")


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)
