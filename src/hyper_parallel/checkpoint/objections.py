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
from hyper_parallel.checkpoint.manifest import Manifest
from hyper_parallel.checkpoint.series import RUN_RECORD, series_at
from hyper_parallel.config import LoraSettings, RunConfig
from hyper_parallel.errors import CheckpointError, ConfigError, InputError
from hyper_parallel.models.building.build import adapter_in_folder, is_text_part
from hyper_parallel.models.building.hub import model_folder, read_json_object
from hyper_parallel.models.building.lora import adapted_towers, unmatched_names
from hyper_parallel.models.structure import stock_model, value_head


def check_settings(config: RunConfig, model: nn.Module) -> list[str]:
    """`model` is the one that `config` describes, with its adapters. This raises, or returns what to warn of."""
    settings, warnings = config.model, []
    objections: list[InputError | None] = [adapter_in_folder(settings)]
    if settings.lora and isinstance(model, PeftModel):
        objections += map(ConfigError, unmatched_names(model, settings.lora))
        if towers := adapted_towers(model):
            if settings.lora.target_modules == "all-linear":
                objections.append(ConfigError(f"With {settings.lora.setting('target_modules')}, {towers}"))
            else:
                warnings.append(towers)
    if config.output.samples and value_head(model) is not None:
        raise ConfigError("output.samples has prompts to complete, and a reward model writes no text. Remove them.")
    if partial_export := _partial_export(settings.path, stock_model(model)):
        if config.output.export:
            way_out = (
                "To train the language model knowingly, set output.export=false and output.save_every=1000, which "
                "saves the last step too. Then run `hyper-parallel export`."
            )
            objections.append(ConfigError(f"{partial_export} {way_out}"))
        else:
            warnings.append(partial_export)
    found = list(filter(None, objections))
    if found and not _goes_on_with_same_model(config):
        raise found[0]
    return [*warnings, *(f"This run goes on as it was stored, but a new one is refused: {each}" for each in found)]


def _partial_export(model_path: str, stock: Any) -> str | None:
    fields, built = read_json_object(model_folder(model_path) / CONFIG_NAME), type(stock).__name__
    whole = (fields.get("architectures") or ["the whole model"])[0]
    if not (is_text_part(stock) and fields.get("text_config")) or whole == built:
        return None
    return (
        f"Only the language model of {whole} is trained. The export is a {built} without its towers, and an adapter "
        f"fits only that class: it loads with AutoModelForCausalLM, not as {whole}."
    )


def _goes_on_with_same_model(config: RunConfig) -> bool:
    """All other differences are for the resume itself to refuse."""
    for state in _stored_states(config):
        if stored := state.get("lineage", {}).get("identity", {}).get("model"):
            lora = LoraSettings(**stored["model.lora"]) if stored["model.lora"] else None
            if (stored["config.json"], lora) == (config_fingerprint(config.model.path), config.model.lora):
                return True
    return False


def _stored_states(config: RunConfig) -> Iterator[dict[str, Any]]:
    """Of the checkpoints that the run may start from, and of its record if it has trained to its end."""
    resume, folder = config.output.resume, Path(config.output.dir)
    if resume == "never":
        return
    for named in [folder] if resume == "auto" else [Path(resume), folder]:
        for path in (named, *(series.path_of(step) for series in series_at(named) for step in series.steps())):
            with suppress(CheckpointError):
                yield Manifest.read(path).state
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (record := json.loads((folder / RUN_RECORD).read_bytes()))["stage"] != "training":
            yield record
