"""Writing a parallel model as a folder that stock transformers or peft loads, one tensor at a time."""

import copy
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS_NAME
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from hyper_parallel.checkpoint.safetensors_files import find_model_file, write_file, write_model_files
from hyper_parallel.checkpoint.source import Source
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.errors import RunError
from hyper_parallel.models.lora import adapter_keys, save_adapter_config, stock_name

Content = tuple[dict[str, Tensor], Iterator[Tensor]]
"""The keys with their shapes and types, and then their values, which are assembled as they are asked for."""

_WRITER = 0
_BASE_FOLDER = "base"
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def export_model(
    model: nn.Module, source: Source, folder: Path, tokenizer: Any = None, dtype: torch.dtype | None = None
) -> None:
    """Call on every rank. `folder` appears whole or not at all. By default tensors have the source's types."""
    weights, adapter = _contents(model, source, dtype)
    if dist.get_rank() != _WRITER:
        for _, values in filter(None, (weights, adapter)):
            deque(values, maxlen=0)  # takes part in assembling each tensor
        return
    with _published(folder) as draft:
        if weights:
            into = draft / _BASE_FOLDER if adapter else draft
            into.mkdir(exist_ok=True)
            write_model_files(into, *weights)
            _save_configs(source.stock, dtype or source.dtype, into)
        if adapter:
            write_file(draft / ADAPTER_WEIGHTS_NAME, *adapter)
            save_adapter_config(model, draft, base=folder / _BASE_FOLDER if weights else None)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)


def export_bytes(model: nn.Module, source: Source, dtype: torch.dtype | None) -> int:
    return sum(like.nbytes for shapes, _ in filter(None, _contents(model, source, dtype)) for like in shapes.values())


def _contents(model: nn.Module, source: Source, dtype: torch.dtype | None) -> tuple[Content | None, Content | None]:
    """The stock weights and the adapter. An adapter comes with its base if that was drawn at random."""
    tensors = model.state_dict(keep_vars=True)
    if not isinstance(model, PeftModel):
        return _full_model(source, tensors, dtype), None
    base = {stock_name(name): tensor for name, tensor in tensors.items() if ".modules_to_save." not in name}
    return None if source.tensors else _full_model(source, base, dtype), _adapter(model, tensors, dtype)


def _full_model(source: Source, tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> Content:
    def stored(fetch: Callable[[Tensor, torch.dtype], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for group in source.groups:
            stored_dtype = dtype if dtype and group.dtype.is_floating_point else group.dtype
            fetched = {name: fetch(tensors[name], stored_dtype) for name in group.names}
            yield from source.to_stored(group, fetched).items()

    return dict(stored(_on_meta)), (value for _, value in stored(_on_writer))


def _adapter(model: PeftModel, tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> Content:
    saved = {key: tensors[name] for key, name in adapter_keys(model).items()}
    shapes = {key: _on_meta(tensor, dtype or tensor.dtype) for key, tensor in saved.items()}
    return shapes, (_on_writer(tensor, shapes[key].dtype) for key, tensor in saved.items())


def _on_meta(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(layout_of(tensor).shape, dtype=dtype, device="meta")


def _on_writer(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # The writer is the first rank of every group that it is in.
    return layout_of(tensor).assemble(local_of(tensor).detach().to(dtype), owner=0)


def _save_configs(stock: Any, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(stock.config)
    config.architectures = [type(stock).__name__]
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
    for name in (GENERATION_CONFIG_NAME, *(_PROCESSOR_FILES if config.sub_configs else ())):
        if original := find_model_file(config.name_or_path, name):
            shutil.copyfile(original, folder / name)
    if stock.is_remote_code():
        custom_object_save(stock, folder, config=config)
        config.save_pretrained(folder)


@contextmanager
def _published(folder: Path) -> Iterator[Path]:
    draft, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunError(f"The model could not be written to {folder}: {error}.") from None
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    draft.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)
