"""Building a stock model on the meta device, where it has shapes but no memory."""

import copy
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import ConfigError, ModelError
from hyper_parallel.models.transformers_private import must_stay_fp32

_KERNEL_CHOICES = ("attn_implementation", "experts_implementation")  # arguments of the model, not config fields


def load_model_config(settings: ModelConfig) -> PreTrainedConfig:
    """The model's `config.json`, with `model.overrides` applied."""
    try:
        config = AutoConfig.from_pretrained(settings.path, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # transformers and the Hub raise many kinds, none of them ours to fix
        raise ModelError(_why_not_loaded(settings, error)) from None
    if getattr(config, "quantization_config", None):
        raise ModelError(f"{settings.setting('path')} is quantised, which cannot be trained. Use its bf16 release.")
    overrides = {key: value for key, value in settings.overrides.items() if key not in _KERNEL_CHOICES}
    if not overrides:
        return config
    # From the file again, so that fields which the class derives (a head's width) follow the overrides.
    fields, _ = PreTrainedConfig.get_config_dict(settings.path)
    _override(fields, config, overrides, "model.overrides")
    try:
        return type(config).from_dict(fields, name_or_path=settings.path)
    except Exception as error:
        raise ConfigError(f"{settings.setting('overrides')} does not suit {type(config).__name__}: {error}") from None


def build_on_meta(config: PreTrainedConfig, settings: ModelConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model with the types that `from_pretrained(dtype=dtype)` gives it."""
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(_config_to_build(config)),
                dtype=dtype,
                trust_remote_code=settings.trust_remote_code,
                **kernel_choices(settings),
            )
    except (ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"{settings.setting('path')} cannot be built as a causal language model: {reason}") from None
    model.name_or_path = model.config.name_or_path = settings.path  # lost if only the text part was built
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and must_stay_fp32(model, name):
            tensor.data = tensor.data.float()
    return model.train()


def kernel_choices(settings: ModelConfig) -> dict[str, Any]:
    return {key: value for key, value in settings.overrides.items() if key in _KERNEL_CHOICES}


def give_fp32_masters(model: nn.Module) -> None:
    """Keep the trainable parameters in fp32, where small updates add up. Frozen ones need no master."""
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()


def _config_to_build(config: PreTrainedConfig) -> PreTrainedConfig:
    """The text part, if the causal model is only that. Older releases choose it only in `from_pretrained`."""
    text, classes = getattr(config, "text_config", None), MODEL_FOR_CAUSAL_LM_MAPPING
    if hasattr(config, "auto_map") or type(config) not in classes or type(text) not in classes:
        return config
    return text if classes[type(config)].config_class is type(text) else config


def _override(fields: dict[str, Any], config: PreTrainedConfig, overrides: Mapping[str, Any], where: str) -> None:
    known = {*config.to_dict(), *config.attribute_map, *fields}
    for key, value in overrides.items():
        if key not in known:
            inner = [f"{sub}.{key}" for sub in config.sub_configs if hasattr(getattr(config, sub, None), key)]
            nearest = inner or difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "See its config.json for the fields."
            raise ConfigError(f"{where}.{key} is not a field of {type(config).__name__}. {hint}")
        name = config.attribute_map.get(key, key)
        current = getattr(config, name, None)
        if isinstance(current, PreTrainedConfig) and isinstance(value, Mapping):
            _override(fields.setdefault(name, {}), current, value, f"{where}.{key}")
            continue
        if name == config.attribute_map.get("num_hidden_layers", "num_hidden_layers") and isinstance(value, int):
            for other in fields.keys() - overrides.keys():
                if "layer" in other and isinstance(fields[other], list) and len(fields[other]) == current:
                    fields[other] = (fields[other] * value)[:value]  # one entry for each layer
        for alias in (alias for alias, target in config.attribute_map.items() if target == name):
            fields.pop(alias, None)
        fields[name] = current | value if isinstance(current, dict) and isinstance(value, dict) else value


def _why_not_loaded(settings: ModelConfig, error: Exception) -> str:
    path, setting = Path(settings.path), settings.setting("path")
    if "trust_remote_code" in str(error):
        return f"{setting} comes with Python code of its own. If you trust it, set model.trust_remote_code=true."
    if path.exists() and not (path / "config.json").exists():
        return f"{setting} holds no config.json. Give the folder of a Hugging Face model."
    reason = str(error).strip().splitlines()[0]
    if path.exists():
        return f"{setting} has a config.json that transformers cannot read: {reason}"
    return f"{setting} is not a folder, and could not be fetched from the Hub. Check the name, and your login: {reason}"
