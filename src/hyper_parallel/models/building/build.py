"""Building a stock model on the meta device, where it has shapes but no memory."""

import copy
import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from hyper_parallel.config import ModelConfig
from hyper_parallel.core.nested import merged
from hyper_parallel.errors import ConfigError, ModelError
from hyper_parallel.models.building.config_checks import check_dropout, check_limits, unusable
from hyper_parallel.models.building.hub import snapshot_of
from hyper_parallel.models.building.stored_config import fetch_model_config, read_model_config, readable_config
from hyper_parallel.models.building.tokenizer import new_token_ids
from hyper_parallel.models.structure import is_composite, value_head
from hyper_parallel.models.transformers_private import keep_in_fp32, must_stay_fp32

_TIE = "tie_word_embeddings"
_KERNEL_CHOICES = ("attn_implementation", "experts_implementation")  # arguments of the model, not config fields


def load_model_config(settings: ModelConfig) -> PreTrainedConfig:
    """The model's `config.json`, with `model.overrides` applied, and with room for added tokens."""
    config = _with_overrides(settings)
    text, ids = config.get_text_config(decoder=True), new_token_ids(settings)
    if ids is not None and ids.stop > (size := text.vocab_size):
        for part in (config, text):  # a table for each layer may be as long
            part.update({key: ids.stop for key, value in vars(part).items() if "vocab_size" in key and value == size})
    return config


def _with_overrides(settings: ModelConfig) -> PreTrainedConfig:
    fetch_model_config(settings)
    check_limits(settings.overrides, "model.overrides")
    config = read_model_config(settings.path, settings.trust_remote_code)
    overrides = {key: value for key, value in settings.overrides.items() if key not in _KERNEL_CHOICES}
    if not overrides:
        return config
    # From the file again, so that fields which the class derives (a head's width) follow the overrides.
    with readable_config(settings.path, settings.trust_remote_code) as (where, options):
        fields, _ = PreTrainedConfig.get_config_dict(where, **options)
    of_text = overrides.get("text_config")
    if isinstance(of_text, dict) and _TIE in of_text and hasattr(config, _TIE):  # a wrapper ties by its own
        overrides = {_TIE: of_text[_TIE]} | overrides
    _override(fields, config, overrides, "model.overrides")
    try:
        return type(config).from_dict(fields, name_or_path=settings.path)
    except Exception as error:
        raise ConfigError(f"{settings.setting('overrides')} does not suit {type(config).__name__}: {error}") from None


def ignored_overrides(settings: ModelConfig) -> list[str]:
    """The keys that leave the config as it was, though they ask for something else."""

    def ignored(wanted: Mapping[str, Any], before: Any, after: Any, where: str) -> Iterator[str]:
        for key, value in wanted.items():
            old, new = (
                each.get(key) if isinstance(each, dict) else getattr(each, key, ...) for each in (before, after)
            )
            if isinstance(value, Mapping) and isinstance(new, dict | PreTrainedConfig) and old not in (None, ...):
                yield from ignored(value, old, new, f"{where}.{key}")
            elif value is None and isinstance(new, dict) and new.get("rope_type", "default") != "default":
                yield f"{where}.{key}"  # the class has a scaled rope for its default
            elif isinstance(old, int | float | str | None) and value is not None and old == new != value:
                yield f"{where}.{key}"

    if not settings.overrides:
        return []
    stored = read_model_config(settings.path, settings.trust_remote_code)
    return list(ignored(settings.overrides, stored, _with_overrides(settings), "model.overrides"))


def build_on_meta(
    config: PreTrainedConfig, settings: ModelConfig, dtype: torch.dtype, needs: Collection[str] = ()
) -> PreTrainedModel:
    """The model that gives what an objective `needs`, with the types that `from_pretrained(dtype=dtype)` gives it."""
    check_dropout(config, settings.setting("path"))
    auto_class, to_build = class_and_config(config, settings, needs)
    to_build.dtype = dtype  # in older releases, a classifier's decoder takes this one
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
        return AutoModelForImageTextToText if _is_wrapper(to_build) else AutoModelForCausalLM, to_build
    auto_class = AutoModelForSequenceClassification
    has_own_code = settings.trust_remote_code and auto_class.__name__ in getattr(config, "auto_map", {})
    if not has_own_code and type(to_build) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        to_build = _text_part(to_build) or to_build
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


def has_towers(settings: ModelConfig) -> bool:
    return is_composite(load_model_config(settings))


def is_classifier(config: PreTrainedConfig) -> bool:
    """Whether its files are of a `...ForSequenceClassification`."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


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
    """Whether its class is also what `AutoModelForCausalLM` makes of a model with towers."""
    kinds = (kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == type(stock).__name__)
    has_whole = any("text_config" in CONFIG_MAPPING[kind].sub_configs for kind in kinds)
    return has_whole and not hasattr(stock.config, "text_config")


def config_to_build(config: PreTrainedConfig) -> PreTrainedConfig:
    """The text part, if `architectures` names the class of only that."""
    text = _text_part(config)
    tables = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    is_named = text and {table.get(text.model_type) for table in tables} & set(config.architectures or ())
    return text if text and (is_named or not _is_wrapper(config)) else config


def with_architecture(config: PreTrainedConfig, architecture: str | None) -> PreTrainedConfig:
    """For a run or a bundle that was stored with the language model of a wrapper alone, and has its names."""
    named = copy.copy(config)
    named.architectures = [architecture] if architecture else config.architectures
    return config if config_to_build(named) is named else named


def _text_part(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """If that is all that `AutoModelForCausalLM` builds of it."""
    text, classes = getattr(config, "text_config", None), MODEL_FOR_CAUSAL_LM_MAPPING
    if hasattr(config, "auto_map") or type(config) not in classes or type(text) not in classes:
        return None
    return text if classes[type(config)].config_class is type(text) else None


def _is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether it is of a language model with towers, of which `AutoModelForCausalLM` builds a part or nothing."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal = type(config) in causal and causal[type(config)].config_class is type(config)
    has_own_code = AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {})
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return is_known and not (is_causal or has_own_code)


def _override(fields: dict[str, Any], config: PreTrainedConfig, overrides: Mapping[str, Any], where: str) -> None:
    known = {*config.to_dict(), *config.attribute_map, *fields}
    for key, value in overrides.items():
        if key not in known:
            inner = [f"{sub}.{key}" for sub in config.sub_configs if hasattr(getattr(config, sub, None), key)]
            if key in ("rope_theta", "rope_scaling") and "rope_parameters" in known:
                inner = ["rope_parameters" + ".rope_theta" * (key == "rope_theta")]
            nearest = inner or difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "See its config.json for the fields."
            raise ConfigError(f"{where}.{key} is not a field of {type(config).__name__}. {hint}")
        name = config.attribute_map.get(key, key)
        current = getattr(config, name, None)
        if isinstance(current, PreTrainedConfig) and isinstance(value, Mapping):
            _override(fields.setdefault(name, current.to_dict()), current, value, f"{where}.{key}")
            continue
        if name == config.attribute_map.get("num_hidden_layers", "num_hidden_layers") and isinstance(value, int):
            for other in fields.keys() - overrides.keys():
                if "layer" in other and isinstance(fields[other], list) and len(fields[other]) == current:
                    fields[other] = (fields[other] * value)[:value]  # one entry for each layer
        for alias in (alias for alias, target in config.attribute_map.items() if target == name):
            fields.pop(alias, None)
        if name == "rope_parameters" and isinstance(current, dict):  # it has what the older fields say, and they win
            if "rope_scaling" in overrides:
                raise ConfigError(f"{where}.rope_scaling is the older name of rope_parameters. Set one of them.")
            fields.pop("rope_scaling", None)
            current = {own: overrides.get(own, each) for own, each in current.items()}
        fields[name] = merged(current, value)
