"""Merging an exported adapter into its base, in one process and without a checkpoint."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME

from hyper_parallel.checkpoint.description import Description, weights_fingerprint
from hyper_parallel.checkpoint.huggingface.card import CARD_NAME, TAG
from hyper_parallel.checkpoint.huggingface.folder import BASE_CONFIG_FOLDER
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.merge import Merger
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPES
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.series import RUN_RECORD, exported_checkpoint
from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import CheckpointError, ModelError
from hyper_parallel.models.building.build import build_on_meta, is_classifier, load_model_config
from hyper_parallel.models.building.lora import stock_name
from hyper_parallel.models.building.stored_adapter import adapter_weights, base_settings_of
from hyper_parallel.models.building.stored_config import read_model_config
from hyper_parallel.models.building.tokenizer import new_token_ids, tokenizer_of
from hyper_parallel.models.preparation import prepared
from hyper_parallel.models.quant.held import formats_of


def adapter_at(path: Path) -> Path | None:
    """The folder itself, or the export of a run that has kept no checkpoint of those weights."""
    if (path / ADAPTER_CONFIG_NAME).exists():
        return path
    return path / "model" if (path / "model" / ADAPTER_CONFIG_NAME).exists() and not exported_checkpoint(path) else None


def merge_stored_adapter(settings: ModelConfig, folder: Path, dtype: torch.dtype | None) -> None:
    adapter = Path(str(settings.adapter))
    if fingerprint := _base_of_run(adapter.parent):
        check_base(settings.path, fingerprint)
    changed = adapter / BASE_CONFIG_FOLDER
    config = config_for_export(
        ModelConfig(path=str(changed), trust_remote_code=settings.trust_remote_code) if changed.is_dir() else settings
    )
    stock = build_on_meta(config, settings, torch.float32, ("values",) if is_classifier(config) else ())
    stored_config = read_model_config(settings.path, settings.trust_remote_code)
    source = WeightSource.pretrained(stock, settings.path, new_token_ids(settings), stored_config)
    model = prepared(copy.deepcopy(stock), settings, source.formats)
    formats = {stock_name(name): each for name, each in formats_of(model).items()}
    source.quantise(formats, DTYPES[base_settings_of(str(adapter)).get("quantized_from", "F32")])
    trained = {name: LazyTensor.of(each) for name, each in adapter_weights(model, str(adapter)).items()}
    # The adapter's own files may have more end tokens, and say how it was trained.
    has_template = (adapter / "chat_template.jinja").exists() and not (adapter / "chat_template.json").exists()
    files = Description(source, tokenizer=tokenizer_of(settings), has_other_template=has_template).files
    files |= {path.name: path.read_bytes() for path in adapter.iterdir() if path.name in files}
    if (card := adapter / CARD_NAME).is_file() and f"- {TAG}\n".encode() in card.read_bytes():
        files[CARD_NAME] = card.read_bytes()
    Merger(model, source, trained).write(folder, dtype, files, None)


def _base_of_run(folder: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):  # it may be no run's folder
        return json.loads((folder / RUN_RECORD).read_bytes())["lineage"]["identity"]["model"]["weights"]
    return None


def config_for_export(settings: ModelConfig) -> Any:
    try:
        return load_model_config(settings)
    except ModelError as error:
        raise ModelError(str(error).replace("set model.trust_remote_code=true", "add --trust-remote-code")) from None


def check_base(base: str, fingerprint: str | None) -> None:
    try:
        is_same = weights_fingerprint(base) == fingerprint
    except ModelError as error:
        raise CheckpointError(
            f"The model that this run started from cannot be read; --base names it. {error}"
        ) from None
    if not is_same:
        raise CheckpointError(f"{base} does not hold the model that this run started from. Name that in --base.")
