"""What makes a run the same run, so that resuming it gives the losses that it would have had."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from hyper_parallel.checkpoint.description import weights_fingerprint
from hyper_parallel.checkpoint.safetensors_files import find_model_file
from hyper_parallel.config import RunConfig
from hyper_parallel.models.build import kernel_choices

BATCH = "train.global_batch"


class Identity(BaseModel):
    """Each part maps keys to values. Files count by their content, so they may move."""

    model_path: str
    model: dict[str, Any]
    data: dict[str, Any]
    schedule: dict[str, Any]

    @classmethod
    def of(cls, config: RunConfig, data_description: Mapping[str, Any]) -> Self:
        values, model = config.model_dump(mode="json"), config.model
        overrides = {
            key: value for key, value in values["model"]["overrides"].items() if key not in kernel_choices(model)
        }
        length = {
            "train.steps": config.train.steps,
            "train.epochs": None if config.train.steps else config.train.epochs,
        }
        return cls(
            model_path=model.path,
            model={
                "model.init": model.init,
                "model.overrides": overrides,
                "model.lora": values["model"]["lora"],
                "config.json": _config_fingerprint(model.path),
                "weights": weights_fingerprint(model.path) if model.init == "pretrained" else None,
            },
            data=json.loads(json.dumps(data_description)),
            schedule={
                **{f"data.{key}": values["data"][key] for key in ("seq_len", "shuffle")},
                **{f"train.{key}": values["train"][key] for key in ("global_batch", "seed", "clip_norm")},
                **length,
                **{f"optimizer.{key}": value for key, value in values["optimizer"].items()},
            },
        )

    def with_batch_of(self, earlier: "Identity") -> Self:
        return self.model_copy(update={"schedule": self.schedule | {BATCH: earlier.schedule[BATCH]}})

    def model_changes(self, earlier: "Identity") -> list[str]:
        changes = _changes(earlier.model, self.model)
        return (
            _changes({"model.path": earlier.model_path}, {"model.path": self.model_path}) + changes if changes else []
        )

    def data_changes(self, earlier: "Identity") -> list[str]:
        return _changes(earlier.data, self.data, are_keys_fixed=False)

    def changes(self, earlier: "Identity") -> list[str]:
        found = [*self.model_changes(earlier), *_changes(earlier.schedule, self.schedule), *self.data_changes(earlier)]
        return list(dict.fromkeys(found))


def _changes(earlier: Mapping[str, Any], now: Mapping[str, Any], are_keys_fixed: bool = True) -> list[str]:
    """Among fixed keys, one that only one side has comes from another version of this package."""
    keys = [key for key in now if key in earlier] if are_keys_fixed else {**earlier, **now}
    return [
        f"{key} was {json.dumps(earlier.get(key))}, and is now {json.dumps(now.get(key))}"
        for key in keys
        if earlier.get(key) != now.get(key)
    ]


def _config_fingerprint(model_path: str) -> str:
    """Of the file, since the config class gains fields with each release of transformers."""
    fields = json.loads(Path(find_model_file(model_path, "config.json") or "").read_bytes())
    kept = {key: value for key, value in fields.items() if key not in ("_name_or_path", "transformers_version")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:16]
