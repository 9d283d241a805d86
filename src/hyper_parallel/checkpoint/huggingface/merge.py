"""Adding an adapter to its base model, one layer at a time, with peft's own arithmetic."""

import copy
from collections.abc import Mapping
from functools import lru_cache

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.source import KeyGroup, WeightSource
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.lora import stock_name


class Merger:
    def __init__(self, model: nn.Module, source: WeightSource, tensors: Mapping[str, LazyTensor]) -> None:
        """`model` is on the meta device, and `tensors` has its values. `source` is untied where the adapter unties."""
        self._model, self._tensors = model, tensors
        self._layers = [name for name, module in model.named_modules() if isinstance(module, LoraLayer)]
        # A trained copy wins over the frozen original.
        self._names = {stock_name(name): name for name in sorted(tensors, key=lambda n: ".modules_to_save." in n)}
        self._merged = lru_cache(maxsize=1)(self._merge)
        self._untie(source)

    def read(self, name: str) -> Tensor:
        """The merged value of the stock model's tensor."""
        own_name = self._names[name]
        layer = self._layer_around(own_name)
        return self._tensors[own_name].whole() if layer is None else self._merged(layer)[own_name]

    def _layer_around(self, name: str) -> str | None:
        """The outermost, since adapters on fused experts wrap each other."""
        return next((layer for layer in self._layers if name.startswith(f"{layer}.")), None)

    @torch.no_grad()
    def _merge(self, name: str) -> dict[str, Tensor]:
        layer = copy.deepcopy(self._model.get_submodule(name)).to_empty(device="cpu")
        for inner, tensor in layer.state_dict(prefix=f"{name}.").items():
            tensor.copy_(self._tensors[inner].whole())
        for module in layer.modules():
            if isinstance(module, LoraLayer):
                try:
                    module.merge()
                except (RuntimeError, ValueError) as error:
                    raise ConfigError(f"peft cannot merge {stock_name(name)}: {error} Leave out --merge.") from None
        return layer.state_dict(prefix=f"{name}.")

    def _untie(self, source: WeightSource) -> None:
        names_of = names_by_tensor(dict(source.stock.named_parameters(remove_duplicate=False)))
        tied = [names for names in names_of.values() if len(names) > 1]
        if any(len({self._origin(name) for name in names}) > 1 for names in tied):
            for config in (source.stock.config, source.stock.config.get_text_config(decoder=True)):
                config.tie_word_embeddings = False
            stored = {name for group in source.groups for name in group.names}
            source.groups += [KeyGroup((n,), source.dtype, n) for names in tied for n in names if n not in stored]

    def _origin(self, name: str) -> object:
        return self._layer_around(self._names[name]) or self._tensors[self._names[name]]
