"""Writing a parallel model as a folder that stock transformers or peft loads, one tensor at a time."""

import copy
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS_NAME
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from hyper_parallel.checkpoint.safetensors_files import write_file, write_model_files
from hyper_parallel.checkpoint.source import Source
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.models.lora import adapter_keys, save_adapter_config

_WRITER = 0


def export_model(
    model: nn.Module, source: Source, folder: Path, tokenizer: Any = None, dtype: torch.dtype | None = None
) -> None:
    """Call on every rank. `folder` appears whole or not at all. By default tensors have the source's types."""
    tensors = model.state_dict(keep_vars=True)
    is_adapter = isinstance(model, PeftModel)
    shapes, values = _adapter(model, tensors, dtype) if is_adapter else _full_model(source, tensors, dtype)
    if dist.get_rank() != _WRITER:
        deque(values, maxlen=0)  # takes part in assembling each tensor
        return
    with _published(folder) as draft:
        if is_adapter:
            write_file(draft / ADAPTER_WEIGHTS_NAME, shapes, values)
            save_adapter_config(model, draft)
        else:
            write_model_files(draft, shapes, values)
            _save_configs(source.stock, dtype or source.dtype, draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)


def _full_model(
    source: Source, tensors: Mapping[str, Tensor], dtype: torch.dtype | None
) -> tuple[dict[str, Tensor], Iterator[Tensor]]:
    def stored(fetch: Callable[[Tensor, torch.dtype], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for group in source.groups:
            stored_dtype = dtype if dtype and group.dtype.is_floating_point else group.dtype
            fetched = {name: fetch(tensors[name], stored_dtype) for name in group.names}
            yield from source.to_stored(group, fetched).items()

    return dict(stored(_on_meta)), (value for _, value in stored(_on_writer))


def _adapter(
    model: PeftModel, tensors: Mapping[str, Tensor], dtype: torch.dtype | None
) -> tuple[dict[str, Tensor], Iterator[Tensor]]:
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
    generation_config = None
    with suppress(OSError):
        generation_config = cached_file(config.name_or_path, GENERATION_CONFIG_NAME)
    if generation_config:
        shutil.copyfile(generation_config, folder / GENERATION_CONFIG_NAME)
    if stock.is_remote_code():
        custom_object_save(stock, folder, config=config)
        config.save_pretrained(folder)


@contextmanager
def _published(folder: Path) -> Iterator[Path]:
    draft, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    draft.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)
