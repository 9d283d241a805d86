"""Settings that would not do what they say. A new run is refused, and one that was stored with them goes on.

Whatever a release accepted and a later one refuses in `model` belongs here, since a resume cannot change that section.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import nn
from transformers.utils import CONFIG_NAME

from hyper_parallel.checkpoint.description import config_fingerprint
from hyper_parallel.checkpoint.manifest import CONFIG_FOLDER, Manifest
from hyper_parallel.checkpoint.series import LAST_WEIGHTS, RUN_RECORD, series_at
from hyper_parallel.config import LoraSettings, RunConfig
from hyper_parallel.core.modules import enclosing
from hyper_parallel.errors import CheckpointError, ConfigError, InputError, ModelError
from hyper_parallel.models.analysis.unused_parts import unused_parts
from hyper_parallel.models.building.build import ignored_overrides
from hyper_parallel.models.building.hub import read_json_object
from hyper_parallel.models.building.lora import stock_name, table_with_frozen_rows, unmatched_names
from hyper_parallel.models.building.stored_adapter import adapter_beside_model
from hyper_parallel.models.building.tokenizer import new_token_ids
from hyper_parallel.models.quant.held import formats_of
from hyper_parallel.models.structure import stock_model, value_head

_NO_IMAGES = "Remove it, or if the data has images further on, set model.towers=true."


def check_settings(config: RunConfig, model: nn.Module) -> list[str]:
    """`model` is the one that `config` describes, with its adapters. This raises, or returns what to warn of."""
    settings = config.model
    objections: list[InputError | None] = [adapter_beside_model(settings)]
    if settings.lora and not settings.adapter and isinstance(model, PeftModel):
        objections += map(ConfigError, unmatched_names(model, settings.lora))
    for key in ignored_overrides(settings):
        objections.append(
            ConfigError(f"{key} has no effect, since the config class derives it from other fields. Set those.")
        )
    if (new := new_token_ids(settings)) and (table := table_with_frozen_rows(model, new)):
        way_out = "Take it out of model.freeze."
        if settings.adapter:
            way_out = "Merge the adapter first, with `hyper-parallel export --merge`, and add them to that model."
        elif settings.lora and settings.freeze == "auto":
            way_out = "Name both tied tables in model.lora.modules_to_save, or neither."
        raise ConfigError(f"The rows of model.add_tokens in {table} are frozen, and would never be learnt. {way_out}")
    if config.output.samples and value_head(model) is not None:
        raise ConfigError("output.samples has prompts to complete, and a reward model writes no text. Remove them.")
    if not any(param.requires_grad for param in model.parameters()):
        raise ConfigError(f"{settings.setting('freeze')} leaves nothing to train. Name fewer parts.")
    if config.optimizer.tower_lr is not None and not _trains_towers(model):
        way_out = "Set model.freeze=[] to train them, or remove it." if settings.towers is True else _NO_IMAGES
        raise ConfigError(f"{config.optimizer.setting('tower_lr')} has no effect, since no tower is trained. {way_out}")
    if config.output.merge_adapter and not settings.lora:
        raise ConfigError("output.merge_adapter=true has no effect without model.lora. Remove it.")
    if settings.quantize in ("nf4", "fp8") and not formats_of(model):
        raise ConfigError(
            f"{settings.setting('quantize')} is for frozen linear layers, and this run has none. "
            "Set model.lora or model.freeze, or remove it."
        )
    found = list(filter(None, objections))
    if found and not _goes_on_with_same_model(config):
        raise found[0]
    return [f"This run goes on as it was stored, but a new one is refused: {each}" for each in found]


def stored_architecture(config: RunConfig) -> str | None:
    """The class that the checkpoints which the run may start from were saved with."""
    for folder in _stored_checkpoints(config):
        with suppress(ModelError, LookupError, TypeError):
            return read_json_object(folder / CONFIG_FOLDER / CONFIG_NAME)["architectures"][0]
    return None


def _goes_on_with_same_model(config: RunConfig) -> bool:
    """All other differences are for the resume itself to refuse."""
    for state in _stored_states(config):
        if stored := state.get("lineage", {}).get("identity", {}).get("model"):
            lora = LoraSettings(**stored["model.lora"]) if stored["model.lora"] else None
            if (stored["config.json"], lora) == (config_fingerprint(config.model.path), config.model.lora):
                return True
    return False


def _stored_checkpoints(config: RunConfig) -> Iterator[Path]:
    resume, folder = config.output.resume, Path(config.output.dir)
    for named in {"never": [], "auto": [folder]}.get(resume, [Path(resume), folder]):
        yield from (named, named / LAST_WEIGHTS)
        yield from (series.path_of(step) for series in series_at(named) for step in series.steps())


def _stored_states(config: RunConfig) -> Iterator[dict[str, Any]]:
    """Of the checkpoints that the run may start from, and of its record if it has trained to its end."""
    for path in _stored_checkpoints(config):
        with suppress(CheckpointError):
            yield Manifest.read(path).state
    if config.output.resume == "never":
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (record := json.loads(Path(config.output.dir, RUN_RECORD).read_bytes()))["stage"] != "training":
            yield record


def _trains_towers(model: nn.Module) -> bool:
    parts = unused_parts(stock_model(model))
    return any(param.requires_grad and enclosing(stock_name(name), parts) for name, param in model.named_parameters())
