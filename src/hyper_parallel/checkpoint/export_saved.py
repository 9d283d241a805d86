"""Exporting a checkpoint, or merging an adapter, in one process that holds a tensor at a time."""

import copy
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME

from hyper_parallel.checkpoint.description import Description, weights_fingerprint
from hyper_parallel.checkpoint.huggingface.card import CARD_NAME, TAG
from hyper_parallel.checkpoint.huggingface.folder import BASE_CONFIG_FOLDER, HubFolder
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.merge import Merger, absent, tensors_of
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPES
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.manifest import CONFIG_FOLDER, ModelRecord
from hyper_parallel.checkpoint.restore import check_fits
from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.checkpoint.series import RUN_RECORD, exported_checkpoint, open_named
from hyper_parallel.config import LoraSettings, ModelConfig
from hyper_parallel.errors import CheckpointError, ConfigError, ModelError
from hyper_parallel.models.building.build import build_on_meta, is_classifier, is_text_part, load_model_config
from hyper_parallel.models.building.lora import adapter_keys, add_adapters, stock_name
from hyper_parallel.models.building.quantisation import formats_asked
from hyper_parallel.models.building.stored_adapter import adapter_weights, base_settings_of, with_stored_adapter
from hyper_parallel.models.building.stored_config import read_model_config
from hyper_parallel.models.building.tokenizer import new_token_ids, tokenizer_of
from hyper_parallel.models.preparation import prepared
from hyper_parallel.models.quant.held import formats_of

logger = logging.getLogger(__name__)


def export_checkpoint(
    path: Path,
    folder: Path,
    *,
    dtype: torch.dtype | Literal["source"] | None = None,
    merge: bool = False,
    base: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write what the run would have exported at that step, and return the folder that it is made from.

    Args:
        path: A checkpoint, or a run's folder, which stands for its newest. To merge, also an adapter's folder.
        dtype: The weights' type. By default the run's `output.export_dtype`.
        merge: Add an adapter to its base model, and write a plain model.
        base: Where the model that the run started from is, if it has moved.
    """
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Choose another, or delete it.")
    if merge and (adapter := _adapter_at(path)):
        settings = ModelConfig(
            path=base or str(adapter), adapter=base and str(adapter), trust_remote_code=trust_remote_code
        )
        _merge_stored_adapter(with_stored_adapter(settings), folder, None if isinstance(dtype, str) else dtype)
        return adapter
    if (path / ADAPTER_CONFIG_NAME).exists():
        raise ConfigError(f"{path} is an exported adapter already. To make a whole model of it, add --merge.")
    checkpoint = open_named(path, only_model=True)
    record = checkpoint.manifest.model
    if not record.keys:
        raise ConfigError(
            f"{checkpoint.folder} was saved by a Trainer, which exports as it saves. "
            f"Load the model from {checkpoint.folder.resolve().parent}."
        )
    if (merge and not record.lora) or (base and not record.base):
        raise ConfigError(f"{checkpoint.folder} holds a whole model. Leave out {'--base' if base else '--merge'}.")
    dtype = None if isinstance(dtype, str) else dtype or DTYPES.get(record.export_dtype or "")
    base = base or record.base

    settings = ModelConfig(path=str(checkpoint.folder / CONFIG_FOLDER), trust_remote_code=trust_remote_code)
    config = _model_config(settings)
    stock = build_on_meta(config, settings, torch.float32, ("values",) if is_classifier(config) else ())
    if is_text_part(stock):
        logger.warning(
            "The export is of a %s, the language model alone. If the run's model.path has a vision or audio tower, "
            "that is left out. Load the export with AutoModelForCausalLM.",
            type(stock).__name__,
        )
    source = _source(stock, record, None if record.lora and not merge else base)
    source.stored_config, saved = config, checkpoint.tensors("weights")
    for name in record.untied:
        source.untie(name)
    model = _adapted(stock, LoraSettings(**record.lora), base) if record.lora else stock
    in_base = (name for name in model.state_dict() if stock_name(name) in source.tensors)
    check_fits(checkpoint, model, set(in_base) - saved.keys())

    files, step = _config_files(checkpoint), checkpoint.manifest.step
    if merge:
        Merger(model, source, saved).write(folder, dtype, files, step)
        return checkpoint.folder
    tensors, keys = tensors_of(model, saved, source), adapter_keys(model) if record.lora else {}
    likes = {name: each.on_meta() for name, each in tensors.items() if each is not source.tensors.get(name)}
    content = HubFolder(source, likes, keys, dtype)
    content.write(folder.resolve(), model, lambda name, to: tensors[name].whole().to(to), files, step)
    return checkpoint.folder


def _adapter_at(path: Path) -> Path | None:
    """The folder itself, or the export of a run that has kept no checkpoint of those weights."""
    if (path / ADAPTER_CONFIG_NAME).exists():
        return path
    return path / "model" if (path / "model" / ADAPTER_CONFIG_NAME).exists() and not exported_checkpoint(path) else None


def _merge_stored_adapter(settings: ModelConfig, folder: Path, dtype: torch.dtype | None) -> None:
    adapter = Path(str(settings.adapter))
    if fingerprint := _base_of_run(adapter.parent):
        _check_base(settings.path, fingerprint)
    changed = adapter / BASE_CONFIG_FOLDER
    config = _model_config(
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
    files = Description(source, tokenizer=tokenizer_of(settings)).files
    files |= {path.name: path.read_bytes() for path in adapter.iterdir() if path.name in files}
    if (card := adapter / CARD_NAME).is_file() and f"- {TAG}\n".encode() in card.read_bytes():
        files[CARD_NAME] = card.read_bytes()
    Merger(model, source, trained).write(folder, dtype, files, None)


def _base_of_run(folder: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):  # it may be no run's folder
        return json.loads((folder / RUN_RECORD).read_bytes())["lineage"]["identity"]["model"]["weights"]
    return None


def _model_config(settings: ModelConfig) -> Any:
    try:
        return load_model_config(settings)
    except ModelError as error:
        raise ModelError(str(error).replace("set model.trust_remote_code=true", "add --trust-remote-code")) from None


def _adapted(stock: Any, lora: LoraSettings, base: str | None) -> nn.Module:
    twin = copy.deepcopy(stock)
    twin.name_or_path = base or twin.name_or_path
    return add_adapters(twin, lora)


def _source(stock: Any, record: ModelRecord, base: str | None) -> WeightSource:
    """With the keys and types of the files that the run started from. Only a `base` has their values."""
    if base is None:
        source = WeightSource(
            stock, {key: LazyTensor(t.shape, DTYPES[t.dtype], absent) for key, t in record.keys.items()}
        )
        if not record.base:
            source.tensors.clear()
        return source
    _check_base(base, record.base_fingerprint)
    source = WeightSource.of_files(stock, base, range(*record.new_tokens) if record.new_tokens else None)
    source.unused = {key: each for key, each in source.unused.items() if key in record.keys}
    if rounding := record.rounding:
        formats = formats_asked(stock, rounding.format)
        source.quantise({name: formats[name] for name in rounding.names}, DTYPES[rounding.dtype])
    return source


def _check_base(base: str, fingerprint: str | None) -> None:
    try:
        is_same = weights_fingerprint(base) == fingerprint
    except ModelError as error:
        raise CheckpointError(
            f"The model that this run started from cannot be read; --base names it. {error}"
        ) from None
    if not is_same:
        raise CheckpointError(f"{base} does not hold the model that this run started from. Name that in --base.")


def _config_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    prefix = f"{CONFIG_FOLDER}/"
    names = (name for name in checkpoint.manifest.files if name.startswith(prefix))
    return {name.removeprefix(prefix): (checkpoint.folder / name).read_bytes() for name in names}
