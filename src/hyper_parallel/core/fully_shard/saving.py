"""A sharded Hugging Face model's `save_pretrained`, for a script that saves it as it would a whole one."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

_PIPELINE_ATTRIBUTE = "_hyper_parallel_stages"


def take_over_save_pretrained(model: nn.Module, pipeline: ProcessGroup | None = None) -> None:
    """The ranks of `pipeline` hold the layers that this one lacks."""
    for each in model.modules():
        if hasattr(type(each), "save_pretrained"):
            vars(each).setdefault("save_pretrained", partial(_save, each))
            if pipeline:
                vars(each)[_PIPELINE_ATTRIBUTE] = pipeline


def pipeline_of(model: nn.Module) -> ProcessGroup | None:
    return next(filter(None, (vars(each).get(_PIPELINE_ATTRIBUTE) for each in model.modules())), None)


def _save(model: Any, *args: Any, **kwargs: Any) -> Any:
    stock_method = type(model).save_pretrained
    has_tensors = any(isinstance(each, Mapping) for each in (*args, kwargs.get("state_dict")))
    if has_tensors or not (pipeline_of(model) or _would_save_shards(model)):
        return stock_method(model, *args, **kwargs)
    from hyper_parallel.checkpoint.pretrained import save_pretrained  # the engine itself knows no model's files

    signature = inspect.signature(stock_method)
    signature.bind(model, *args, **kwargs)
    _, folder, *others = signature.parameters
    options = dict(zip((folder, *others), args, strict=False)) | kwargs
    return save_pretrained(model, options.pop(folder), **options)


def _would_save_shards(model: nn.Module) -> bool:
    is_adapter, tensors = hasattr(model, "peft_config"), model.state_dict(keep_vars=True).values()
    return any(isinstance(each, DTensor) and (each.requires_grad or not is_adapter) for each in tensors)
