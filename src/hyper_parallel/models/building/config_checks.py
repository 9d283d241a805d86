"""What is wrong with a model's config, in terms of its fields."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers.activations import ACT2FN

from hyper_parallel.errors import ModelError

MOST_LAYERS = 1024
MOST_EXPERTS = 65536  # Doge has 16,384

_LIMITS = (
    (
        re.compile(r"(n|num)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(de|en)coder_layers|depth"),
        MOST_LAYERS,
        "layers",
    ),
    (re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts"), MOST_EXPERTS, "experts in a layer"),
)
DROPOUT = re.compile(r"(.*[._])?(dropout(_prob|_rate|_p)?|pdrop)")
_SIZE = re.compile(r"(hidden|intermediate|vocab)_size|head_dim|num_(attention|key_value)_heads|n_(embd|head|inner)")


def check_limits(fields: Mapping[str, Any], where: str) -> None:
    """Before a config class or a model makes something for each layer or expert."""
    for name, value in _flat(fields):
        for pattern, most, what in _LIMITS:
            if pattern.fullmatch(name.rpartition(".")[2]) and isinstance(value, int) and value > most:
                raise ModelError(f"{where} has {name}={value}, and the limit is {most:,} {what}. Check the number.")


def check_dropout(config: Any, where: str) -> None:
    """Attention reads its dropout only in the first training step."""
    for name, value in _flat(config.to_dict()):
        if DROPOUT.fullmatch(str(name)) and isinstance(value, int | float) and not 0 <= value <= 1:
            raise ModelError(
                f"{where} has {name}={value}, which is not a probability from 0 to 1. "
                "Correct its config.json, or model.overrides."
            )


def unusable(config: Any, what_happened: str, error: Exception) -> ModelError:
    """For a model whose own code has raised `error`."""
    reason = str(error).strip().partition("\n")[0]
    cause = next(_faults(config.get_text_config(decoder=True), error), f"{type(error).__name__}: {reason}")
    return ModelError(f"{what_happened}: {cause.rstrip('.')}. Correct its config.json, or model.overrides.")


def _faults(text: Any, error: Exception) -> Iterator[str]:
    """They only explain a failure: a model that does not read a field works with any value in it."""
    for name, value in _flat(text.to_dict()):
        if isinstance(error, KeyError) and isinstance(value, str) and error.args == (value,):
            nearest = difflib.get_close_matches(value.lower(), list(ACT2FN) if "act" in name else [], n=1)
            yield f"{name}={value} is unknown to transformers{''.join(f', which has {each}' for each in nearest)}"
        if _SIZE.fullmatch(name) and isinstance(value, int) and value < 1:
            yield f"{name}={value} is not a size"
    pad, vocabulary = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if isinstance(pad, int) and isinstance(vocabulary, int) and not -vocabulary <= pad < vocabulary:
        yield f"pad_token_id={pad} is outside the vocabulary, of vocab_size={vocabulary}"
    heads, kv_heads = getattr(text, "num_attention_heads", None), getattr(text, "num_key_value_heads", None)
    if isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads and heads % kv_heads:
        yield f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}"


def _flat(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]
