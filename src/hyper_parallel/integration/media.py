"""Context parallelism for a batch with images or other extras: it is split once they are merged into the text."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.nested import map_tensors
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.structure import find_language_model, stock_model


@contextmanager
def split_at_decoder(model: nn.Module, inputs: Mapping[str, Any], places: Tensor) -> Iterator[None]:
    """`model` is given the whole `inputs`, and its decoder only some tokens.

    Args:
        places: Those tokens' indices among all rows laid end to end, and -1 for padding.
    """
    shape, name = inputs["input_ids"].shape, type(stock_model(model)).__name__

    def refuse(what: str) -> ConfigError:
        return ConfigError(f"Context parallelism cannot split the {what} that {name} makes for this batch. Use cp=1.")

    def pick(tensor: Tensor) -> Tensor:
        own = places.to(tensor.device)
        picked = tensor.flatten(0, 1)[own][None]
        return picked & (own >= 0) if tensor.dtype == torch.bool else picked

    def split(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs = dict(kwargs)
        mask, positions = kwargs.pop("attention_mask", None), kwargs.pop("position_ids", None)
        if mask is not None and mask is not inputs.get("attention_mask"):  # it lets an image's tokens see each other
            raise refuse("attention mask")
        marks = [
            each
            for each in kwargs.values()
            if isinstance(each, Tensor) and (each.dtype, each.shape) == (torch.bool, shape)
        ]

        def own_part(tensor: Tensor) -> Tensor:
            if tensor.shape[:2] == shape:
                return pick(tensor)
            for marked in marks:  # features for just the marked tokens, such as those of an image
                if tensor.ndim == 2 and len(tensor) == marked.sum():
                    return tensor[pick(marked.flatten().cumsum(0).view(shape) - 1)[pick(marked)]]
            raise refuse(f"tensor of shape {list(tensor.shape)}")

        args, kwargs = map_tensors(own_part, (args, kwargs))
        if positions is None:
            positions = torch.arange(shape[1], device=inputs["input_ids"].device)[None]
        positions = positions.expand(*positions.shape[:-2], *shape).flatten(-2)[..., None, places.to(positions.device)]
        return args, kwargs | {"position_ids": positions, "attention_mask": positions.new_ones(1, len(places))}

    with find_language_model(model).register_forward_pre_hook(split, with_kwargs=True):
        yield
