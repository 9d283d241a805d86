"""peft's trainable tokens, at the cost of their own rows. peft copies the table in each forward, and its gradient."""

from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn import functional

from hyper_parallel.core.wrap import Forward, Order, wrap


def compute_rows_apart(model: nn.Module) -> None:
    layers: list[Any] = [each for each in model.modules() if isinstance(each, TrainableTokensLayer)]
    for layer in layers:
        if isinstance(layer.base_layer, nn.Embedding | nn.Linear) and len(layer.token_indices) == 1:
            wrap(layer, partial(_with_rows, layer, {}), Order.KERNEL)


def _with_rows(layer: Any, on_device: dict[torch.device, Tensor], stock: Forward, inputs: Tensor) -> Tensor:
    ((name, ids),) = layer.token_indices.items()
    if layer.disable_adapters or layer.merged or name not in layer.active_adapters:
        return stock(inputs)
    if inputs.device not in on_device:
        on_device[inputs.device] = torch.tensor(ids, device="cpu").to(inputs.device, non_blocking=True)
    table, index = layer.base_layer, on_device[inputs.device]
    rows, frozen = layer.trainable_tokens_delta[name].to(table.weight.dtype), table(inputs)
    if isinstance(table, nn.Linear):
        own = functional.linear(inputs, rows, None if table.bias is None else table.bias[index])
        return frozen.index_copy_(-1, index, own)
    is_trained, places = (inputs[..., None] == index).max(-1)
    own = functional.embedding(places, rows, ids.index(table.padding_idx) if table.padding_idx in ids else None)
    scale = getattr(table, "embed_scale", 1)
    return (own * (scale.to(own.dtype) if isinstance(scale, Tensor) else scale)).where(is_trained[..., None], frozen)
