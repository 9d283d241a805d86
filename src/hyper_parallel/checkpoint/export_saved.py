"""Exporting a checkpoint, in one process that holds a tensor at a time."""

import copy
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.description import weights_fingerprint
from hyper_parallel.checkpoint.huggingface.folder import HubFolder
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.merge import Merger
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPES, open_stored_tensors
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.manifest import CONFIG_FOLDER, ModelRecord
from hyper_parallel.checkpoint.restore import check_fits
from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.checkpoint.series import open_named
from hyper_parallel.checkpoint.snapshot import named_tensors
from hyper_parallel.config import LoraSettings, ModelConfig
from hyper_parallel.errors import CheckpointError, ConfigError, ModelError
from hyper_parallel.models.building.build import build_on_meta, is_classifier, is_text_part, load_model_config
from hyper_parallel.models.building.lora import adapter_keys, add_adapters, stock_name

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
    """Write what the run would have exported at that step, and return the checkpoint's folder.

    Args:
        path: A checkpoint, or a run's folder, which stands for its newest.
        dtype: The weights' type. By default the run's `output.export_dtype`.
        merge: Add an adapter to its base model, and write a plain model.
        base: Where an adapter's base model is, if it has moved.
    """
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Choose another, or delete it.")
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
    model = _adapted(stock, LoraSettings(**record.lora), base) if record.lora else stock
    source = _source(stock, record, base if merge else None)
    frozen = [name for name, param in model.named_parameters() if base and not param.requires_grad]
    check_fits(checkpoint, model, frozen)
    tensors = _tensors(model, checkpoint.tensors("weights"), source)

    if merge:
        merger = Merger(model, source, tensors)
        content, read = HubFolder(source, stock.state_dict(), {}, dtype), merger.read
    else:
        likes = {name: tensor.on_meta() for name, tensor in tensors.items()}
        content = HubFolder(source, likes, adapter_keys(model) if record.lora else {}, dtype)
        read = partial(_whole, tensors)
    content.write(folder.resolve(), model, lambda name, dtype: read(name).to(dtype), _config_files(checkpoint))
    return checkpoint.folder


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
            stock, {key: LazyTensor(t.shape, DTYPES[t.dtype], _absent) for key, t in record.keys.items()}
        )
        if not record.base:
            source.tensors.clear()
        return source
    try:
        is_same = weights_fingerprint(base) == record.base_fingerprint
    except ModelError as error:
        raise CheckpointError(
            f"The model that this adapter was trained on cannot be read; --base names it. {error}"
        ) from None
    if not is_same:
        raise CheckpointError(f"{base} does not hold the model that this adapter was trained on. Name that in --base.")
    return WeightSource(stock, open_stored_tensors(base))


def _tensors(model: nn.Module, saved: Mapping[str, LazyTensor], source: WeightSource) -> dict[str, LazyTensor]:
    """Under every name that they have in `model`: from the checkpoint, or else from the base model."""
    everything = model.state_dict(keep_vars=True)
    found = {
        tensor: source.tensors[stock_name(n)] for n, tensor in everything.items() if stock_name(n) in source.tensors
    }
    found |= {tensor: saved[name] for name, tensor in named_tensors(model).items() if name in saved}
    return {
        name: found.get(tensor) or LazyTensor(tensor.shape, tensor.dtype, _absent if tensor.numel() else _empty)
        for name, tensor in everything.items()
    }


def _config_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    prefix = f"{CONFIG_FOLDER}/"
    names = (name for name in checkpoint.manifest.files if name.startswith(prefix))
    return {name.removeprefix(prefix): (checkpoint.folder / name).read_bytes() for name in names}


def _whole(tensors: Mapping[str, LazyTensor], name: str) -> Tensor:
    return tensors[name].whole()


def _empty(region: tuple[slice, ...]) -> Tensor:
    return torch.empty([part.stop - part.start for part in region])


def _absent(_region: object) -> NoReturn:
    raise CheckpointError("The export needs a tensor that the checkpoint does not hold.")
