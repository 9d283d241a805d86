"""What makes a run the same run, so that resuming it gives the losses that it would have had."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel

from hyper_parallel.checkpoint.description import config_fingerprint, weights_fingerprint
from hyper_parallel.checkpoint.manifest import new_checksum
from hyper_parallel.config import ModelConfig, RunConfig
from hyper_parallel.config.on_resume import FixedKey, fixed_keys
from hyper_parallel.frozen_settings import STARTING_MODEL, frozen_model_settings
from hyper_parallel.models.building.build import kernel_choices
from hyper_parallel.models.building.stored_adapter import adapter_file

BATCH = "train.global_batch"


class Identity(BaseModel):
    """Each part maps keys to values. Files count by their content, so they may move."""

    model_path: str
    model: dict[str, Any]
    data: dict[str, Any]
    schedule: dict[str, Any]

    @classmethod
    def of(cls, config: RunConfig, data_description: Mapping[str, Any]) -> Self:
        model, values = config.model, {each.key: each.value for each in _fixed_keys(config)}
        values["model.overrides"] = {
            key: value for key, value in values["model.overrides"].items() if key not in kernel_choices(model)
        }
        if config.train.steps:
            values["train.epochs"] = None
        for role, path in (("reference", config.objective.reference), ("teacher", config.objective.teacher)):
            values[f"objective.{role}"] = (
                _content_of(frozen_model_settings(config, path)) if path and path != STARTING_MODEL else None
            )
        of_model = {key: value for key, value in values.items() if key.startswith(model.prefix)}
        return cls(
            model_path=model.path,
            model={
                **of_model,
                "config.json": config_fingerprint(model.path),
                "model.adapter": model.adapter and _adapter_fingerprint(model.adapter),
                "weights": weights_fingerprint(model.path) if model.init == "pretrained" else None,
            },
            data=json.loads(json.dumps(data_description)),
            schedule={key: value for key, value in values.items() if key not in of_model},
        )

    @property
    def is_of_first_release(self) -> bool:
        return "data.packing" not in self.schedule

    def with_newer_keys(self, config: RunConfig) -> Self:
        """The version of this package that stored it may have lacked some keys, and so ran as their defaults do."""
        assumed = {each.key: self.data.get(each.key, each.default) for each in _fixed_keys(config)}
        model = {key: value for key, value in assumed.items() if key.startswith(config.model.prefix)} | self.model
        if config.model.lora and (lora := model["model.lora"]):
            model["model.lora"] = {each.key.rpartition(".")[2]: each.default for each in fixed_keys(config.model.lora)}
            model["model.lora"] |= lora
        return self.model_copy(update={"model": model, "schedule": assumed | self.schedule})

    def with_batch_of(self, earlier: "Identity") -> Self:
        return self.model_copy(update={"schedule": self.schedule | {BATCH: earlier.schedule[BATCH]}})

    def model_changes(self, earlier: "Identity") -> list[str]:
        changes = _changes(earlier.model, self.model)
        return (
            _changes({"model.path": earlier.model_path}, {"model.path": self.model_path}) + changes if changes else []
        )

    def data_changes(self, earlier: "Identity") -> list[str]:
        """The first release kept no checksum of a stream's content."""
        known = {key: value for key, value in self.data.items() if key in earlier.data or not key.endswith(".content")}
        return _changes(earlier.data, known, are_keys_fixed=False)

    def is_relabelled_from(self, earlier: "Identity") -> bool:
        """Whether the data has the first release's tokens and rows, and so its positions, but for a checksum."""
        sizes = [
            {key: str(value).partition(", checksum")[0] for key, value in each.data.items()} for each in (self, earlier)
        ]
        return earlier.is_of_first_release and sizes[0] == sizes[1]

    def changes(self, earlier: "Identity") -> list[str]:
        found = [*self.model_changes(earlier), *_changes(earlier.schedule, self.schedule), *self.data_changes(earlier)]
        return list(dict.fromkeys(found))


def _content_of(model: ModelConfig) -> str:
    base = f"a model with config.json {config_fingerprint(model.path)} and weights {weights_fingerprint(model.path)}"
    return f"{base}, and {_adapter_fingerprint(model.adapter)}" if model.adapter else base


def _adapter_fingerprint(adapter: str) -> str:
    with adapter_file(adapter).open("rb") as file:
        return f"an adapter with checksum {hashlib.file_digest(file, new_checksum).hexdigest()}"


def _fixed_keys(config: RunConfig) -> Iterator[FixedKey]:
    for _, section in config:
        yield from fixed_keys(section)
    for number, source in enumerate(config.data.train):
        yield from fixed_keys(source, f"data.train[{number}].")


def _changes(earlier: Mapping[str, Any], now: Mapping[str, Any], are_keys_fixed: bool = True) -> list[str]:
    """Among fixed keys, one that only `earlier` has comes from another version of this package."""
    keys = now if are_keys_fixed else {**earlier, **now}
    return [
        f"{key} was {json.dumps(earlier.get(key))}, and is now {json.dumps(now.get(key))}"
        for key in keys
        if earlier.get(key) != now.get(key)
    ]
