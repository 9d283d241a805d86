"""The settings in the JSON file that `hyper_parallel_args` names."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from hyper_parallel.config import Strategy
from hyper_parallel.distributed.mesh import divisors
from hyper_parallel.errors import ConfigError, one_of

DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "token_dispatcher": ("all_to_all", "deredundency"),
    "device_type": ("auto", "npu", "cuda", "cpu"),
    "param_dtype": (None, *DTYPES),
    "reduce_dtype": (None, *DTYPES),
    "reshard_after_forward": (None, True, False),
    "activation_mode": ("none", "recompute", "swap"),
    "activation_swap_inputs": (True, False),
}


@dataclass
class HyperParallelArguments:
    """Not frozen: LlamaFactory overwrites some fields with those of its YAML. docs/llamafactory.md explains each."""

    tp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1
    efsdp_size: int | None = None
    token_dispatcher: str = "all_to_all"
    device_type: str = "auto"
    param_dtype: str | None = None
    reduce_dtype: str | None = None
    reshard_after_forward: bool | None = None
    fsdp_size: int | None = None
    activation_mode: str = "none"
    activation_swap_inputs: bool = True
    plan_overrides: Mapping[str, Any] | None = None
    reads_logits: bool = field(default=False, init=False, repr=False)
    """Whether LlamaFactory's loss reads the logits although it gives the model labels."""

    @classmethod
    def from_finetuning_args(cls, finetuning_args: Any) -> Self:
        """Its `hyper_parallel_args` is nothing, the path of a JSON file, or a mapping."""
        if getattr(finetuning_args, "pissa_convert", False):
            raise ConfigError(
                "pissa_convert saves the adapter on one rank, which has only shards of it. "
                "Prepare the adapter with LlamaFactory's scripts/pissa_init.py instead."
            )
        given = getattr(finetuning_args, "hyper_parallel_args", None)
        arguments = cls.from_dict(_read_json(given) if isinstance(given, str | PathLike) else given or {})
        arguments.reads_logits = bool(getattr(finetuning_args, "use_asft_loss", False))
        return arguments

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        if not isinstance(config, Mapping):
            raise ConfigError(
                f'hyper_parallel_args holds {config!r}. It should be an object, such as {{"cp_size": 2}}.'
            )
        known = [each.name for each in fields(cls) if each.init]
        for key in config.keys() - known:
            guesses = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {guesses[0]}?" if guesses else f"Its keys are {', '.join(known)}."
            raise ConfigError(f"hyper_parallel_args has no key {key}. {hint}")
        arguments = cls(**config)
        arguments.validate()
        return arguments

    def validate(self) -> None:
        """All that does not depend on the number of ranks."""
        for key in ("tp_size", "cp_size", "ep_size", "efsdp_size", "fsdp_size"):
            size = getattr(self, key)
            if not (type(size) is int and size > 0) and not (size is None and "fsdp" in key):
                raise ConfigError(f"{key}={size!r} is not valid: it should be a positive whole number.")
        for key, choices in _CHOICES.items():
            value = getattr(self, key)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                raise ConfigError(f"{key}={value!r} is not valid: it should be {one_of(map(json.dumps, choices))}.")
        if not isinstance(self.plan_overrides, Mapping | None):
            raise ConfigError("plan_overrides should map module names to specs, as parallel.plan_overrides does.")

    def strategy(self, world_size: int) -> Strategy:
        self.validate()
        ranks = world_size // _dividing(self, "tp_size", world_size, "ranks")
        shards = ranks if (self.fsdp_size or ranks) >= ranks else _dividing(self, "fsdp_size", ranks, "ranks")
        for key in ("cp_size", "ep_size"):
            _dividing(self, key, shards, "ranks that share a copy of the model")
        if self.efsdp_size is not None and self.ep_size > 1:
            _dividing(self, "efsdp_size", ranks // self.ep_size, "ranks that have the same experts")
        if self.token_dispatcher != "all_to_all" and self.ep_size > 1:
            raise ConfigError(f"token_dispatcher={self.token_dispatcher} is not supported. Use all_to_all.")
        return Strategy(
            dp_replicate=ranks // shards,
            tp=self.tp_size,
            cp=self.cp_size,
            ep=self.ep_size,
            plan_overrides=dict(self.plan_overrides or {}),
        )


def _dividing(arguments: HyperParallelArguments, key: str, count: int, what: str) -> int:
    size = getattr(arguments, key)
    if count % size:
        raise ConfigError(f"{key}={size} does not divide the {count} {what}. Use {one_of(divisors(count))}.")
    return size


def _read_json(path: str | PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ConfigError(f"hyper_parallel_args should be a JSON file, but {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"hyper_parallel_args should be a JSON file, but {path} is not JSON: {error}.") from None
