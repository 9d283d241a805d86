"""`load_best_model_at_end`, for which LlamaFactory's own trainer never calls us."""

from functools import cache, wraps
from typing import Any

from torch import nn
from transformers import trainer

from hyper_parallel.core.fully_shard.api import HSDPModule
from hyper_parallel.core.torch_private import without_compile
from hyper_parallel.integration.checkpoints import Folder, load_model


@cache
def read_our_checkpoints_as_fsdp() -> None:
    """transformers' Trainer looks for Accelerate's FSDP files. Writing those too would double every checkpoint."""
    stock_load = trainer.load_fsdp_model

    @wraps(stock_load)
    def load(plugin: Any, accelerator: Any, model: nn.Module, folder: Folder, *args: Any, **kwargs: Any) -> Any:
        if isinstance(without_compile(model), HSDPModule) and load_model(model, folder):
            return None
        return stock_load(plugin, accelerator, model, folder, *args, **kwargs)

    trainer.load_fsdp_model = load
