"""Building a stock model on the meta device, where it has shapes but no memory."""

import copy
import difflib
import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import ConfigError, ModelError
from hyper_parallel.models.building.config_checks import check_dropout, check_limits, unusable
from hyper_parallel.models.building.hub import (
    fetch_code,
    model_files,
    model_folder,
    pinned,
    read_json_object,
    refuse_if_only_uncached,
    snapshot_of,
)
from hyper_parallel.models.building.lora import add_adapters
from hyper_parallel.models.structure import value_head
from hyper_parallel.models.transformers_private import keep_in_fp32, must_stay_fp32

_KERNEL_CHOICES = ("attn_implementation", "experts_implementation")  # arguments of the model, not config fields


def fetch_model_config(settings: ModelConfig) -> None:
    """Refuses a `model.path` that has none."""
    folder = model_folder(settings.path, CONFIG_NAME)
    if not folder.exists() and not snapshot_of(settings.path):
        raise ModelError(f"{settings.setting('path')} is not a folder, nor the name of a model on the Hub.")
    if not (folder / CONFIG_NAME).is_file():
        if objection := adapter_in_folder(settings):
            raise objection
        refuse_if_only_uncached(settings.path, CONFIG_NAME)
        raise ModelError(f"{settings.setting('path')} holds no config.json. Give the folder of a Hugging Face model.")
    if settings.trust_remote_code:
        fetch_code(settings.path, CONFIG_NAME)


def adapter_in_folder(settings: ModelConfig) -> ModelError | None:
    if settings.init != "pretrained" or ADAPTER_CONFIG_NAME not in model_files(settings.path):
        return None
    return ModelError(
        f"{settings.setting('path')} holds a peft adapter ({ADAPTER_CONFIG_NAME}), which from_pretrained would "
        "apply and a run cannot. Merge it into its base first, with peft's merge_and_unload or `hyper-parallel "
        "export --merge`. To train the base without it, give a folder that holds only the base."
    )


def read_model_config(model_path: str, trust_remote_code: bool) -> PreTrainedConfig:
    """The model's `config.json` as it is."""
    with _readable_config(model_path, trust_remote_code) as (where, options):
        try:
            config = AutoConfig.from_pretrained(where, trust_remote_code=trust_remote_code, **options)
        except Exception as error:  # transformers raises many kinds, none of them ours to fix
            raise ModelError(_why_not_loaded(model_path, where, error)) from None
    config.name_or_path = model_path
    return config


def load_model_config(settings: ModelConfig) -> PreTrainedConfig:
    """The model's `config.json`, with `model.overrides` applied."""
    fetch_model_config(settings)
    check_limits(settings.overrides, "model.overrides")
    config = read_model_config(settings.path, settings.trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise ModelError(f"{settings.setting('path')} is quantised, which cannot be trained. Use its bf16 release.")
    overrides = {key: value for key, value in settings.overrides.items() if key not in _KERNEL_CHOICES}
    if not overrides:
        return config
    # From the file again, so that fields which the class derives (a head's width) follow the overrides.
    with _readable_config(settings.path, settings.trust_remote_code) as (where, options):
        fields, _ = PreTrainedConfig.get_config_dict(where, **options)
    _override(fields, config, overrides, "model.overrides")
    try:
        return type(config).from_dict(fields, name_or_path=settings.path)
    except Exception as error:
        raise ConfigError(f"{settings.setting('overrides')} does not suit {type(config).__name__}: {error}") from None


def build_on_meta(
    config: PreTrainedConfig, settings: ModelConfig, dtype: torch.dtype, needs: Collection[str] = ()
) -> PreTrainedModel:
    """The model that gives what an objective `needs`, with the types that `from_pretrained(dtype=dtype)` gives it."""
    check_dropout(config, settings.setting("path"))
    auto_class, to_build = class_and_config(config, settings, needs)
    failure = (
        f"{settings.setting('path')} cannot be built as a {'reward' if 'values' in needs else 'causal language'} model"
    )
    try:
        with torch.device("meta"):
            model = auto_class.from_config(
                to_build,
                dtype=dtype,
                trust_remote_code=settings.trust_remote_code,
                **kernel_choices(settings),
                **_code_revision(config, settings, auto_class),
            )
    except ImportError as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"{failure}: {reason}") from None
    except Exception as error:  # the model's own code, on fields that its config class has let through
        raise unusable(config, failure, error) from None
    if "values" in needs and value_head(model) is None:
        raise ModelError(f"{failure}: {type(model).__name__} has no linear layer that scores each token. Use another.")
    model.name_or_path = model.config.name_or_path = settings.path  # lost if only the text part was built
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and must_stay_fp32(model, name):
            tensor.data = tensor.data.float()
    if dtype != torch.float32:  # beside fp32 masters, those that the class itself made so could not be told
        keep_in_fp32(model, [name for name, each in model.state_dict().items() if each.dtype == torch.float32])
    return model.train()


def class_and_config(config: PreTrainedConfig, settings: ModelConfig, needs: Collection[str]) -> tuple[Any, Any]:
    """The auto class of the model that gives what an objective `needs`, and a config of its own to build it from."""
    to_build = copy.deepcopy(config_to_build(config))
    if "values" not in needs:
        return AutoModelForCausalLM, to_build
    auto_class = AutoModelForSequenceClassification
    has_own_code = settings.trust_remote_code and auto_class.__name__ in getattr(config, "auto_map", {})
    if not has_own_code and type(to_build) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise ModelError(
            f"{settings.setting('path')} is a {config.model_type} model, for which transformers has no "
            "...ForSequenceClassification, so no reward model of it could be loaded. Use another model."
        )
    if is_classifier(config) and config.num_labels != 1:
        raise ModelError(
            f"{settings.setting('path')} is a classifier with {config.num_labels} labels, and a reward model has one. "
            "Start from the causal model."
        )
    to_build.num_labels = 1
    return auto_class, to_build


def is_classifier(config: PreTrainedConfig) -> bool:
    """Whether its files are of a `...ForSequenceClassification`."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def build_described(settings: ModelConfig, dtype: torch.dtype, needs: Collection[str] = ()) -> nn.Module:
    """The model that `settings` describe, on the meta device and with its adapters."""
    model = build_on_meta(load_model_config(settings), settings, dtype, needs)
    return add_adapters(model, settings.lora) if settings.lora else model


def kernel_choices(settings: ModelConfig) -> dict[str, Any]:
    return {key: value for key, value in settings.overrides.items() if key in _KERNEL_CHOICES}


def give_fp32_masters(model: nn.Module) -> None:
    """Keep the trainable parameters in fp32, where small updates add up. Frozen ones need no master."""
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()


def _code_revision(config: PreTrainedConfig, settings: ModelConfig, auto_class: Any) -> dict[str, str]:
    """For a model with code of its own, which transformers would otherwise look up on the Hub."""
    reference = getattr(config, "auto_map", {}).get(auto_class.__name__)
    if not (reference and settings.trust_remote_code):
        return {}
    snapshot = snapshot_of(reference.rpartition("--")[0] or config.name_or_path)
    return {"code_revision": snapshot.commit} if snapshot else {}


def is_text_part(stock: PreTrainedModel) -> bool:
    """Whether its class is also what a model with towers is built as."""
    kinds = (kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == type(stock).__name__)
    has_whole = any("text_config" in CONFIG_MAPPING[kind].sub_configs for kind in kinds)
    return has_whole and not hasattr(stock.config, "text_config")


def config_to_build(config: PreTrainedConfig) -> PreTrainedConfig:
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


@contextmanager
def _readable_config(model_path: str, trust_remote_code: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Arguments for `from_pretrained`, which reads only plain UTF-8: not what Notepad or PowerShell may write."""
    path = model_folder(model_path, CONFIG_NAME) / CONFIG_NAME
    fields = read_json_object(path)
    check_limits(fields, str(path))
    if (trust_remote_code and "auto_map" in fields) or "configuration_files" in fields:  # it names files beside it
        yield model_path, pinned(model_path)
        return
    with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as scratch:
        Path(scratch, CONFIG_NAME).write_text(json.dumps(fields))
        yield scratch, {}


def _why_not_loaded(model_path: str, read_from: str, error: Exception) -> str:
    setting = f"model.path={model_path}"
    if "trust_remote_code" in str(error):
        return f"{setting} comes with Python code of its own. If you trust it, set model.trust_remote_code=true."
    is_encoding = isinstance(error.__context__, json.JSONDecodeError | UnicodeError)  # since we could read it
    reason = " ".join(str(error).strip().partition("\n\n")[0].split()).replace(read_from, model_path)
    return f"{setting} has a config.json that transformers cannot read: " + (
        "save it as UTF-8 without a byte-order mark (BOM)." if is_encoding else reason
    )
