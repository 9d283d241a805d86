"""Exporting a checkpoint, in one process that holds a tensor at a time."""

import copy
import logging
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.folder import HubFolder
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.merge import Merger, absent, tensors_of
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPES
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.manifest import CONFIG_FOLDER, ModelRecord
from hyper_parallel.checkpoint.merge_saved import adapter_at, check_base, config_for_export, merge_stored_adapter
from hyper_parallel.checkpoint.restore import check_fits
from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.checkpoint.series import open_named
from hyper_parallel.config import LoraSettings, ModelConfig
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.build import build_on_meta, is_classifier, is_text_part
from hyper_parallel.models.building.lora import adapter_keys, add_adapters, stock_name
from hyper_parallel.models.building.quantisation import formats_asked
from hyper_parallel.models.building.stored_adapter import with_stored_adapter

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
    if merge and (adapter := adapter_at(path)):
        settings = ModelConfig(
            path=base or str(adapter), adapter=base and str(adapter), trust_remote_code=trust_remote_code
        )
        merge_stored_adapter(with_stored_adapter(settings), folder, None if isinstance(dtype, str) else dtype)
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
    config = config_for_export(settings)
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
    check_base(base, record.base_fingerprint)
    source = WeightSource.of_files(stock, base, range(*record.new_tokens) if record.new_tokens else None)
    source.unused = {key: each for key, each in source.unused.items() if key in record.keys}
    if rounding := record.rounding:
        formats = formats_asked(stock, rounding.format)
        source.quantise({name: formats[name] for name in rounding.names}, DTYPES[rounding.dtype])
    return source


def _config_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    prefix = f"{CONFIG_FOLDER}/"
    names = (name for name in checkpoint.manifest.files if name.startswith(prefix))
    return {name.removeprefix(prefix): (checkpoint.folder / name).read_bytes() for name in names}
