"""What a checkpoint says of its model, so that it can be exported without the run's config."""

import copy
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.card import CARD_NAME
from hyper_parallel.checkpoint.huggingface.config import lasting_overrides, save_config
from hyper_parallel.checkpoint.huggingface.folder import BASE_CONFIG_FOLDER
from hyper_parallel.checkpoint.huggingface.model_files import ModelFiles
from hyper_parallel.checkpoint.huggingface.safetensors_files import (
    DTYPE_NAMES,
    bytes_of,
    find_model_file,
    open_stored_tensors,
)
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.manifest import ModelRecord, Rounding, TensorType, new_checksum
from hyper_parallel.checkpoint.snapshot import named_tensors
from hyper_parallel.config import LoraSettings, ModelConfig
from hyper_parallel.errors import RunError
from hyper_parallel.models.building.build import kernel_choices
from hyper_parallel.models.building.hub import read_json_object
from hyper_parallel.models.building.lora import stock_name
from hyper_parallel.models.building.processor import PROCESSOR_FILES, copy_processor, processor_source
from hyper_parallel.models.building.stored_adapter import BASE_SETTINGS_NAME
from hyper_parallel.models.building.tokenizer import new_token_ids
from hyper_parallel.models.structure import stock_model, value_head

logger = logging.getLogger(__name__)

_LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")
COMPANION_FILES = (GENERATION_CONFIG_NAME, *PROCESSOR_FILES, *_LICENCE_FILES)
"""What an export copies from its source, beside the config and the tokenizer."""

_SAMPLED_TENSORS = 64
_SAMPLED_LENGTH = 16


@dataclass(frozen=True)
class Description:
    source: WeightSource
    lora: LoraSettings | None = None
    tokenizer: Any = None
    export_dtype: torch.dtype | None = None
    end_token_ids: Sequence[int] = ()
    """Tokens that end an answer in the training data, and so must end generation."""

    settings: ModelConfig | None = None
    card: str | None = None
    has_other_template: bool = False
    to_merge: nn.Module | None = None
    """If the adapters are exported merged: the model with them, on the meta device."""

    def left_out(self, model: nn.Module) -> set[str]:
        """The frozen weights, which the source holds already."""
        params = dict(model.named_parameters())
        return params.keys() - self.held(params).keys()

    def held(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those whose values only the model has."""
        kept = self.source.tensors if self.lora else self.source.frozen
        frozen = (name for name, each in tensors.items() if isinstance(each, nn.Parameter) and not each.requires_grad)
        left_out = {name for name in frozen if stock_name(name) in kept}
        return {name: each for name, each in tensors.items() if name not in left_out}

    @cached_property
    def record(self) -> ModelRecord:
        source, settings = self.source, self.settings
        is_needed = source.tensors and (self.lora or source.frozen or source.unused)
        base, new = (
            source.stock.config.name_or_path if is_needed else None,
            new_token_ids(settings) if settings else None,
        )
        shapes = ModelFiles(source, source.stock.state_dict()).shapes
        return ModelRecord(
            keys={key: TensorType(shape=like.shape, dtype=DTYPE_NAMES[like.dtype]) for key, like in shapes.items()},
            export_dtype=DTYPE_NAMES[self.export_dtype] if self.export_dtype else None,
            lora=self.lora.model_dump(mode="json") if self.lora else None,
            base=str(Path(base).resolve()) if base and Path(base).exists() else base,
            base_fingerprint=weights_fingerprint(base) if base else None,
            new_tokens=None if new is None else (new.start, new.stop),
            rounding=self._rounding,
            untied=source.untied,
        )

    @property
    def _rounding(self) -> Rounding | None:
        if not (self.source.rounded and self.settings):
            return None
        dtype = DTYPE_NAMES[next(iter(self.source.rounded.values()))]
        return Rounding(format=self.settings.quantize, dtype=dtype, names=sorted(self.source.rounded))

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The config, the tokenizer and so on, by their paths in a Hugging Face folder."""
        try:
            with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as scratch:
                folder = Path(scratch)
                self._write_files(folder)
                paths = filter(Path.is_file, sorted(folder.rglob("*")))
                return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        except Exception as error:
            if not isinstance(error, OSError) and type(error) is not Exception:  # which tokenizers raises
                raise
            raise RunError(
                f"The model's config and tokenizer could not be written to the folder for temporary files: {error}. "
                "Make room there, or set TMPDIR to another."
            ) from None

    def give_generation_config(self, model: nn.Module) -> None:
        """The export's, so that `generate` and `save_pretrained` go by it too."""
        with suppress(TypeError, ValueError):  # training needs none, and `from_pretrained` will say what is wrong
            if fields := self._generation_fields():
                stock_model(model).generation_config = GenerationConfig.from_dict(fields)

    @property
    def _is_reward_model(self) -> bool:
        return value_head(self.source.stock) is not None

    def _generation_fields(self) -> dict[str, Any] | None:
        config = self.source.stock.config
        if self._is_reward_model:
            return None
        original = find_model_file(config.name_or_path, GENERATION_CONFIG_NAME)
        stored = read_json_object(Path(original)) if original else None
        if not self.end_token_ids:
            return stored
        fields = GenerationConfig.from_model_config(config).to_diff_dict() if stored is None else dict(stored)
        listed = fields.get("eos_token_id")
        known = [each for each in (listed if isinstance(listed, list) else [listed]) if each is not None]
        if not (added := [each for each in self.end_token_ids if each not in known]):
            return stored
        fields.pop("_from_model_config", None)  # with which transformers may derive it from the config again
        return fields | {"eos_token_id": known + added}

    def _write_files(self, folder: Path) -> None:
        source, config = self.source, self.source.stock.config
        save_config(source, None, folder, keeps_codes=bool(source.encoded))
        if self.card:
            (folder / CARD_NAME).write_text(self.card, encoding="utf-8")
        if config.sub_configs and (name := (self.settings and processor_source(self.settings)) or config.name_or_path):
            copy_processor(name, folder, keeps_template=not self.has_other_template, is_of_adapter=bool(self.lora))
        for original in filter(None, (find_model_file(config.name_or_path, name) for name in _LICENCE_FILES)):
            shutil.copyfile(original, folder / Path(original).name)
        if (fields := self._generation_fields()) is not None:
            (folder / GENERATION_CONFIG_NAME).write_text(json.dumps(fields, indent=2) + "\n")
        if self.tokenizer is not None:
            self._tokenizer_to_save().save_pretrained(folder)
        if self.lora and source.tensors:
            self._describe_base(folder)

    def _describe_base(self, folder: Path) -> None:
        """Where it is not just what its files hold."""
        source, fields = self.source, dict[str, Any]()
        if (changed := lasting_overrides(source)) or self._is_reward_model:  # which has num_labels and pad_token_id
            save_config(source, None, folder / BASE_CONFIG_FOLDER, keeps_codes=bool(source.encoded))
        if self.settings and changed:
            kernels = kernel_choices(self.settings)
            fields["overrides"] = {key: value for key, value in self.settings.overrides.items() if key not in kernels}
        if rounding := self._rounding:
            fields |= {"quantize": rounding.format, "quantized_from": rounding.dtype}
        if fields := {key: value for key, value in fields.items() if value}:
            (folder / BASE_SETTINGS_NAME).write_text(json.dumps(fields, indent=2) + "\n")
        others = [name for name in changed if "vocab_size" not in name]
        if others and not self._is_reward_model and self.to_merge is None:
            logger.warning(
                "model.overrides changes %s, which an adapter cannot record. Load its base with the config in the "
                "adapter's %s/, or use `hyper-parallel export --merge`.",
                ", ".join(others),
                BASE_CONFIG_FOLDER,
            )

    def _tokenizer_to_save(self) -> Any:
        """A reward model's must pad with the token that its config has."""
        pad = getattr(self.source.stock.config.get_text_config(), "pad_token_id", None)
        if not self._is_reward_model or pad in (None, self.tokenizer.pad_token_id):
            return self.tokenizer
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        return tokenizer


@dataclass(frozen=True)
class NoDescription:
    """For a Trainer's checkpoint. The Hugging Face files beside it say what the model is."""

    files: dict[str, bytes] = field(default_factory=dict)
    record = ModelRecord(keys={}, export_dtype=None, lora=None, base=None, base_fingerprint=None)

    def left_out(self, model: nn.Module) -> set[str]:
        """Frozen weights under an adapter, and their quantization state: the script loads them again."""
        if not isinstance(model, PeftModel):
            return set()
        buffers = set(model.buffers())
        return {name for name, each in named_tensors(model).items() if not (each.requires_grad or each in buffers)}


def config_fingerprint(model_path: str) -> str:
    """Of the file, since the config class gains fields with each release of transformers."""
    fields = read_json_object(Path(find_model_file(model_path, "config.json") or ""))
    kept = {key: value for key, value in fields.items() if key not in ("_name_or_path", "transformers_version")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:16]


def weights_fingerprint(model_path: str) -> str:
    """Tells models apart wherever their files are, from all keys and shapes and a corner of some tensors.

    Checkpoints hold its results, so it must never change.
    """
    tensors = sorted(open_stored_tensors(model_path).items())
    checksum = new_checksum(json.dumps([(key, tensor.shape) for key, tensor in tensors]).encode())
    for index in sorted({len(tensors) * sample // _SAMPLED_TENSORS for sample in range(_SAMPLED_TENSORS)}):
        _, tensor = tensors[index]
        checksum.update(bytes_of(tensor[tuple(slice(0, min(size, _SAMPLED_LENGTH)) for size in tensor.shape)]))
    return checksum.hexdigest()
