"""A peft adapter's folder: the settings that it stands for, and its weights."""

import copy
import dataclasses
import json
import logging
import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, set_peft_model_state_dict
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, CONFIG_NAME

from hyper_parallel.config import LoraSettings, ModelConfig, RunConfig
from hyper_parallel.core.nested import merged
from hyper_parallel.errors import ConfigError, ModelError
from hyper_parallel.models.building.hub import model_files, model_folder, read_json_object
from hyper_parallel.models.building.lora import is_of_adapter
from hyper_parallel.models.structure import find_language_model, stock_model, value_head

logger = logging.getLogger(__name__)

BASE_SETTINGS_NAME = "base_settings.json"
"""Beside an adapter: the keys of the `model` section under which its base was something else than its files."""

_PREFIX = "base_model.model."
_SAY_NOTHING_OF_THE_LAYERS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_type", "peft_version", "runtime_config"),
    *("init_lora_weights", "eva_config", "qalora_group_size", "megatron_core"),
}
_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga", "astra")
_SCALE_THE_ADAPTER = ("r", "alpha", "use_rslora", "rank_pattern", "alpha_pattern")


def with_model_settled(config: RunConfig) -> RunConfig:
    """Every command starts with this."""
    return config.model_copy(update={"model": with_stored_adapter(config.model)})


def with_stored_adapter(settings: ModelConfig) -> ModelConfig:
    """With the base in `path`, the adapter in `adapter`, and its settings in `lora`. A second call changes nothing."""
    path, adapter = settings.path, settings.adapter
    if is_adapter_alone(path):
        if adapter or settings.init == "random":
            other = settings.setting("adapter" if adapter else "init")
            raise ConfigError(
                f"{settings.setting('path')} is an adapter, and {other} needs a whole model. Give its base."
            )
        adapter = path
    if adapter is None:
        return settings
    setting = f"model.{'path' if adapter == path else 'adapter'}={adapter}"
    if ADAPTER_CONFIG_NAME not in model_files(adapter):
        raise ModelError(f"{setting} holds no {ADAPTER_CONFIG_NAME}. Give the folder of a peft adapter.")
    fields = read_json_object(model_folder(adapter, ADAPTER_CONFIG_NAME) / ADAPTER_CONFIG_NAME)
    if is_adapter_alone(path):
        path = _base_of(fields, setting)
    base = base_settings_of(adapter)
    changes = {
        "path": path,
        "adapter": adapter,
        "lora": _agreed(_lora_of(fields, setting), settings.lora, setting),
        "overrides": merged(base.get("overrides", {}), settings.overrides),
        "quantize": base.get("quantize", "auto") if settings.quantize == "auto" else settings.quantize,
    }
    return ModelConfig(**dict(settings) | changes)


def is_adapter_alone(path: str) -> bool:
    return ADAPTER_CONFIG_NAME in (files := model_files(path)) and CONFIG_NAME not in files


def base_settings_of(adapter: str) -> dict[str, Any]:
    file = model_folder(adapter, BASE_SETTINGS_NAME) / BASE_SETTINGS_NAME
    return read_json_object(file) if file.is_file() else {}


def adapter_beside_model(settings: ModelConfig) -> ModelError | None:
    if settings.adapter or settings.init != "pretrained" or ADAPTER_CONFIG_NAME not in model_files(settings.path):
        return None
    return ModelError(
        f"{settings.setting('path')} holds a peft adapter ({ADAPTER_CONFIG_NAME}) beside a whole model. To train the "
        f"adapter on, set model.adapter={settings.path}. To train the model without it, give a folder that lacks it."
    )


def adapter_file(adapter: str) -> Path:
    """It is downloaded, unless the cache has it."""
    for name in (each for each in (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME) if each in model_files(adapter)):
        return model_folder(adapter, name) / name
    raise ModelError(f"The adapter {adapter} lacks {ADAPTER_SAFE_WEIGHTS_NAME}. Download or copy it again.")


def parts_without_adapters(adapter: str | None, parts: Sequence[str]) -> list[str]:
    """By each part's own name, since transformers has moved the towers of some models."""
    keys = list(_read(adapter)) if adapter is not None and parts else []
    return [part for part in parts if not any(f".{part.rpartition('.')[2]}." in key for key in keys)]


def adapter_weights(model: PeftModel, adapter: str) -> dict[str, Tensor]:
    """All that the file holds, by their names in `model`, which is on the meta device."""
    twin, problem = copy.deepcopy(model), f"The adapter {adapter} does not fit {model.name_or_path}"
    way_out = "Give the base that it was trained on, and in model.add_tokens any that its tokenizer lacks."
    found: dict[str, Tensor] = {}
    twin.register_load_state_dict_pre_hook(lambda _, renamed, *__: found.update(renamed))  # peft knows the older keys
    try:
        with warnings.catch_warnings(action="ignore"):
            result = set_peft_model_state_dict(
                twin, stored_tensors(adapter, stock_model(model)), low_cpu_mem_usage=True
            )
    except (RuntimeError, KeyError, ValueError) as error:
        reason = " ".join(str(error).splitlines()[:2]).replace("\t", "")
        raise ModelError(f"{problem} ({type(error).__name__}: {reason}). {way_out}") from None
    if result.unexpected_keys:
        raise ModelError(f"{problem}, which has no place for {result.unexpected_keys[0]}. {way_out}")
    for name in (name for name, _ in model.named_parameters() if is_of_adapter(name) and name not in found):
        raise ModelError(f"{problem}, since it lacks {name}. {way_out}")
    return found


def stored_tensors(adapter: str, stock: Any) -> dict[str, Tensor]:
    """Under the keys that they have for the class of `stock`."""
    moved = _moved_in(stock)
    return {_PREFIX + _within(moved, key.removeprefix(_PREFIX)): each for key, each in _read(adapter).items()}


def lora_within(stock: Any, lora: LoraSettings, adapter: str) -> LoraSettings:
    """An adapter may be of a wrapper's language model alone, which `AutoModelForCausalLM` builds."""
    if getattr(lora, "task_type", None) == "CAUSAL_LM" and value_head(stock) is not None:
        raise ConfigError(
            f"The adapter {adapter} is of a causal model, and has no head for a reward. Merge it first, with "
            "`hyper-parallel export --merge`, and start from that model."
        )
    lists = {key: value for key, value in lora if key.endswith("_modules") and isinstance(value, list)}
    moved = _moved_in(stock)
    return lora.model_copy(update={key: [_within(moved, name) for name in names] for key, names in lists.items()})


def _moved_in(stock: Any) -> dict[str, str]:
    """From how a name starts in the language model alone, to the place in `stock` of its first part."""
    if not hasattr(stock.config, "text_config"):
        return {}
    paths, inner = {module: path for path, module in stock.named_modules()}, find_language_model(stock)
    moved = {f"model.{name}": paths[inner] for name, _ in inner.named_children()}
    return moved | {"lm_head": paths.get(stock.get_output_embeddings(), "lm_head")}


def _within(moved: Mapping[str, str], name: str) -> str:
    first, _, rest = name.partition(".")
    return (
        f"{own}.{rest}"
        if rest and (own := moved.get(first) or moved.get(f"{first}.{rest.partition('.')[0]}"))
        else name
    )


def _read(adapter: str) -> dict[str, Tensor]:
    file = adapter_file(adapter)
    try:
        return load_peft_weights(str(file.parent), device="cpu")
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ModelError(
            f"{file} is damaged, or holds more than tensors ({reason}). Download or copy it again."
        ) from None


def _base_of(fields: dict[str, Any], setting: str) -> str:
    base, way_out = (
        fields.get("base_model_name_or_path"),
        "Set model.path to the base, and model.adapter to this folder.",
    )
    if not base or not isinstance(base, str) or fields.get("revision") not in (None, "main"):
        raise ModelError(f"{setting} is an adapter that names no base, or another revision than main. {way_out}")
    try:
        is_there = bool(model_files(base))
    except ModelError as error:
        raise ModelError(f"{setting} is an adapter whose base cannot be read. {error} {way_out}") from None
    if not is_there:
        raise ModelError(f"{setting} is an adapter of {base}, which is not there. {way_out}")
    return base


def _lora_of(fields: dict[str, Any], setting: str) -> LoraSettings:
    if fields.get("peft_type") != "LORA":
        raise ModelError(f"{setting} is an adapter of type {fields.get('peft_type')}, and only LORA can be trained.")
    if str(start := fields.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise ModelError(f"{setting} began with {start}, which changes the base. Convert it to a plain LoRA with peft.")
    defaults = json.loads(json.dumps(dataclasses.asdict(LoraConfig()), default=str))
    own = {key: value for key, value in fields.items() if key not in _SAY_NOTHING_OF_THE_LAYERS}
    named = {
        "r": own.pop("r", defaults["r"]),
        "alpha": own.pop("lora_alpha", defaults["lora_alpha"]),
        "dropout": own.pop("lora_dropout", 0.0),
        "target_modules": own.pop("target_modules", None) or [],
    }
    # A field of a newer peft than this one counts only if it is on.
    changed = {key: value for key, value in own.items() if value not in (None, {}, [], defaults.get(key, False))}
    return LoraSettings(**named, **changed)


def _agreed(stored: LoraSettings, given: LoraSettings | None, setting: str) -> LoraSettings:
    own = {} if given is None else given.model_dump(exclude_unset=True)
    for key in _SCALE_THE_ADAPTER:
        if key in own and (own[key] or None) != (value := getattr(stored, key, None)):
            raise ConfigError(
                f"model.lora.{key}={own[key]}, but {setting} was trained with {value}. Remove model.lora to go on "
                "with that adapter. For a new one, merge it into its base first, with `hyper-parallel export --merge`."
            )
    if others := [key for key, value in own.items() if key != "dropout" and value != getattr(stored, key, None)]:
        logger.warning("%s has its own layers, so model.lora.%s is not used.", setting, others[0])
    return LoraSettings(**stored.model_dump() | {"dropout": own.get("dropout", stored.dropout)})
