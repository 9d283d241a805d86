"""Exporting a run's model from the ranks that hold it."""

from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn

from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.huggingface.folder import HubFolder
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.merge import Merger
from hyper_parallel.checkpoint.huggingface.model_files import Fetch, ModelFiles
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.whole_model import WholeModel
from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.models.building.lora import adapter_keys


def export_model(model: nn.Module, description: Description, folder: Path, step: int | None = None) -> None:
    """Call on every rank. `folder` appears whole or not at all, and a failure is raised on all.

    By default tensors have the source's types.
    """
    whole, source = WholeModel(model), description.source
    held = description.held(whole.tensors)
    if (twin := description.to_merge) is not None:
        fetches = [(name, each.dtype) for name, each in held.items()]

        def write_merged(fetch: Fetch) -> None:
            trained = {name: LazyTensor.of(fetch(name, dtype)) for name, dtype in fetches}
            Merger(twin, source, trained).write(folder, description.export_dtype, description.files, step)

        whole.stream(fetches, write_merged)
        return
    if source.encoded and not isinstance(model, PeftModel) and _are_still_as_stored(model, source):
        held = {name: each for name, each in held.items() if name not in source.stored_as_codes}
    keys = adapter_keys(whole.as_stock()) if isinstance(model, PeftModel) else {}
    content = HubFolder(
        source, held | {name: whole.tensors[name] for name in keys.values()}, keys, description.export_dtype
    )
    whole.stream(content.fetches(), partial(content.write, folder, model, files=description.files, step=step))


def export_bytes(model: nn.Module, description: Description) -> int:
    """Call on every rank."""
    source, dtype, held = description.source, description.export_dtype, description.held(WholeModel(model).tensors)
    is_adapter = description.lora and description.to_merge is None
    likes = [each.to(dtype) for each in set(held.values()) if each.requires_grad] if is_adapter else []
    if not (is_adapter and source.tensors):
        likes += ModelFiles(source, source.stock.state_dict() if description.lora else held, dtype).shapes.values()
    return sum(like.nbytes for like in likes)


def master_bytes(model: nn.Module, description: Description) -> int:
    """The most that a checkpoint's weights take. Call on every rank."""
    return sum(4 * each.numel() for each in set(description.held(WholeModel(model).tensors).values()))


def _are_still_as_stored(model: nn.Module, source: WeightSource) -> bool:
    """Whether no weight that was dequantised has changed. After real training, the first one tells."""

    def is_same(name: str, param: Tensor) -> bool:
        layout_of(param).take(source.tensors[name], stored := torch.empty_like(local_of(param)))
        return stored.equal(local_of(param))

    params = [(name, param) for name, param in model.named_parameters() if name in source.stored_as_codes]
    return all(gather_json(outside_timeout(lambda: all(is_same(*each) for each in params)), dist.group.WORLD))
