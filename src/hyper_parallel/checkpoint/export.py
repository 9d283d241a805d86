"""Exporting a run's model from the ranks that hold it."""

from pathlib import Path

from peft import PeftModel
from torch import nn

from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.huggingface.folder import HubFolder
from hyper_parallel.checkpoint.whole_model import WholeModel
from hyper_parallel.models.building.lora import adapter_keys


def export_model(model: nn.Module, description: Description, folder: Path) -> None:
    """Call on every rank. `folder` appears whole or not at all, and a failure is raised on all.

    By default tensors have the source's types.
    """
    whole, content = _content(model, description)
    whole.stream(content.fetches(), lambda fetch: content.write(folder, model, fetch, description.files))


def export_bytes(model: nn.Module, description: Description) -> int:
    """Call on every rank."""
    return _content(model, description)[1].nbytes


def _content(model: nn.Module, description: Description) -> tuple[WholeModel, HubFolder]:
    whole = WholeModel(model)
    keys = adapter_keys(whole.as_stock()) if isinstance(model, PeftModel) else {}
    return whole, HubFolder(description.source, whole.tensors, keys, description.export_dtype)
