"""The config of an export: what the model computes and holds, and nothing of how it was trained."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save

from hyper_parallel.checkpoint.huggingface.source import WeightSource

_FOR_TRAINING = re.compile(
    r"use_cache|return_dict|gradient_checkpointing|output_(router_logits|attentions|hidden_states)"
    r"|.*loss_(coef|coefficient|alpha|weight)|.*(dropout|pdrop|layer_?drop|drop_path|drop_rate|jitter).*"
)
_ALSO_FOR_INFERENCE = {("phimoe", "router_jitter_noise")}  # its router's threshold
_PREDICTION_LAYERS = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")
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


def save_config(source: WeightSource, dtype: torch.dtype, folder: Path) -> None:
    stock, config = source.stock, exported_config(source)
    config.architectures = [type(stock).__name__]
    has_prediction_layers = any(_PREDICTION_MODULE.search(name) for name, _ in stock.named_parameters())
    for part in _parts(config):
        part.dtype = dtype
        if not has_prediction_layers:
            _drop_multi_token_prediction(part)
    config.save_pretrained(folder)
    if stock.is_remote_code():
        custom_object_save(stock, folder, config=config)
        config.save_pretrained(folder)


def _drop_multi_token_prediction(config: Any) -> None:
    """transformers does not build those layers, and a server that reads of them would look for their tensors."""
    fields = vars(config)
    for name in [name for name in fields if _PREDICTION_LAYERS.fullmatch(name) and fields[name]]:
        fields[name] = 0
        fields |= {key: [] for key, value in fields.items() if key.startswith("mtp_") and isinstance(value, list)}


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _parts(part)


def _differences(ours: dict[str, Any], stored: dict[str, Any]) -> Iterator[str]:
    for name, value in ours.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            yield from (f"{name}.{inner}" for inner in _differences(value, stored[name]))
        elif value != stored.get(name) and name != "dtype" and not name.startswith("_"):
            yield name
