"""The config of an export: what the model computes and holds, and nothing of how it was trained."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.models.building.hub import model_folder, read_json_object

Fields = dict[str, Any]

_FOR_TRAINING = re.compile(
    r"use_cache|return_dict|gradient_checkpointing|output_(router_logits|attentions|hidden_states)"
    r"|.*loss_(coef|coefficient|alpha|weight)|.*(dropout|pdrop|layer_?drop|drop_path|drop_rate|jitter).*"
)
_ALSO_FOR_INFERENCE = {("phimoe", "router_jitter_noise")}  # its router's threshold
_PREDICTION_LAYERS = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")
_QUANTISATION = "quantization_config"
_PREDICTION_MODULE = re.compile(r"mtp|nextn")


def exported_config(source: WeightSource) -> Any:
    config = copy.deepcopy(source.stock.config)
    for part, stored in zip(_parts(config), _parts(source.stored_config or config), strict=False):
        for name in filter(_FOR_TRAINING.fullmatch, vars(stored)):
            if (part.model_type, name) not in _ALSO_FOR_INFERENCE:
                setattr(part, name, getattr(stored, name))
    return config


def lasting_overrides(source: WeightSource) -> list[str]:
    """The fields in which the trained model differs from its files' config."""
    if source.stored_config is None:
        return []
    ours, stored = exported_config(source).to_dict(), source.stored_config.to_dict()
    return sorted(_differences(ours, stored))


def save_config(source: WeightSource, dtype: torch.dtype | None, folder: Path, keeps_codes: bool = False) -> None:
    """The source's own file, with only what has changed. Older libraries could not read all that this one writes."""
    stock, config = source.stock, exported_config(source)
    config.architectures = [type(stock).__name__]
    has_prediction_layers = source.unused or any(map(_PREDICTION_MODULE.search, stock.state_dict()))
    for part in _parts(config):
        part.dtype = dtype or source.dtype
        if not keeps_codes:
            vars(part).pop(_QUANTISATION, None)
        if not has_prediction_layers:
            _drop_multi_token_prediction(part)
    if stock.is_remote_code():
        custom_object_save(stock, folder, config=config)
    elif source.stored_config is not None and _save_as_changes(config, source.stored_config, dtype, folder):
        return
    config.save_pretrained(folder)


def _save_as_changes(config: Any, stored_config: Any, dtype: torch.dtype | None, folder: Path) -> bool:
    """False if the file would then mean something else, as when it spells a changed field in an older way."""
    fields = read_json_object(model_folder(config.name_or_path, CONFIG_NAME) / CONFIG_NAME)
    if fields.get("model_type") != config.model_type or "configuration_files" in fields:
        return False
    ours, stored = _plain(config), _plain(stored_config)
    folder.mkdir(parents=True, exist_ok=True)
    changed = _with_changes(fields, ours, stored, ours["dtype"] if dtype else None)
    (folder / CONFIG_NAME).write_text(json.dumps(changed, indent=2) + "\n")
    with suppress(Exception):  # config classes validate with errors of many types
        return not any(_differences(ours, _plain(type(config).from_pretrained(folder))))
    return False


def _with_changes(fields: Fields, ours: Fields, stored: Fields, dtype: str | None) -> Fields:
    changed = {name: value for name, value in fields.items() if name != _QUANTISATION or name in ours}
    for name, value in ours.items():
        if isinstance(value, dict) and "model_type" in value and isinstance(fields.get(name), dict):
            changed[name] = _with_changes(fields[name], value, stored.get(name) or {}, dtype)
        elif any(_differences({name: value}, stored)):
            changed[name] = value
    if dtype:
        changed |= dict.fromkeys(fields.keys() & {"dtype", "torch_dtype"} or ["dtype"], dtype)
    return changed


def _plain(config: Any) -> Fields:
    return json.loads(config.to_json_string(use_diff=False))


def _drop_multi_token_prediction(config: Any) -> None:
    """A server that reads of those layers would look for their tensors."""
    fields = vars(config)
    for name in [name for name in fields if _PREDICTION_LAYERS.fullmatch(name) and fields[name]]:
        fields[name] = 0
        fields |= {key: [] for key, value in fields.items() if key.startswith("mtp_") and isinstance(value, list)}


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _parts(part)


def _differences(ours: Fields, stored: Fields) -> Iterator[str]:
    for name, value in ours.items():
        are_nested = isinstance(value, dict) and isinstance(stored.get(name), dict)
        inner = [f"{name}.{each}" for each in _differences(value, stored[name])] if are_nested else []
        is_ignored = name in ("dtype", "transformers_version") or str(name).startswith("_")
        if are_nested and "model_type" in value:
            yield from inner
        elif value != stored.get(name) and not is_ignored:
            yield from inner or [str(name)]  # it may only have lost a key
