"""Adding an adapter to its base model, one layer at a time, with peft's own arithmetic."""

import copy
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.folder import HubFolder
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.source import KeyGroup, WeightSource
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.errors import CheckpointError, ConfigError
from hyper_parallel.models.building.lora import stock_name

_MERGING = LoraLayer, TrainableTokensLayer


def tensors_of(model: nn.Module, trained: Mapping[str, LazyTensor], source: WeightSource) -> dict[str, LazyTensor]:
    """Under every name that they have in `model`: the `trained` ones, or else the source's."""
    everything = model.state_dict(keep_vars=True)
    found = {each: source.tensors[stock_name(n)] for n, each in everything.items() if stock_name(n) in source.tensors}
    found |= {each: trained[name] for name, each in everything.items() if name in trained}
    return {
        name: found.get(each) or LazyTensor(each.shape, each.dtype, absent if each.numel() else _empty)
        for name, each in everything.items()
    }


def absent(_region: object) -> NoReturn:
    raise CheckpointError("The export needs a tensor that the checkpoint does not hold.")


def _empty(region: tuple[slice, ...]) -> Tensor:
    return torch.empty([part.stop - part.start for part in region])


class Merger:
    def __init__(self, model: nn.Module, source: WeightSource, trained: Mapping[str, LazyTensor]) -> None:
        """`model` is on the meta device, and has its adapters. `source` is untied where they untie."""
        self._model, self._source, self._tensors = model, source, tensors_of(model, trained, source)
        self._layers = [name for name, module in model.named_modules() if isinstance(module, _MERGING)]
        # A trained copy wins over the frozen original.
        self._names = {stock_name(name): name for name in sorted(self._tensors, key=lambda n: ".modules_to_save." in n)}
        self._merged = lru_cache(maxsize=1)(self._merge)
        self._untie(source)

    def write(self, folder: Path, dtype: torch.dtype | None, files: Mapping[str, bytes], step: int | None) -> None:
        likes = {name: like for name, like in self._source.stock.state_dict().items() if name in self._names}
        content = HubFolder(self._source, likes, {}, dtype)
        content.write(folder.resolve(), self._model, lambda name, to: self._read(name).to(to), files, step)

    def _read(self, name: str) -> Tensor:
        own_name = self._names[name]
        layer = self._layer_around(own_name)
        return self._tensors[own_name].whole() if layer is None else self._merged(layer)[own_name]

    def _layer_around(self, name: str) -> str | None:
        """The outermost, since adapters on fused experts wrap each other."""
        return next((layer for layer in self._layers if name.startswith(f"{layer}.")), None)

    @torch.no_grad()
    def _merge(self, name: str) -> dict[str, Tensor]:
        layer = copy.deepcopy(self._model.get_submodule(name)).float().to_empty(device="cpu")
        for inner, tensor in layer.state_dict(prefix=f"{name}.").items():
            tensor.copy_(self._tensors[inner].whole())
        for module in layer.modules():
            if isinstance(module, _MERGING):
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
        """Equal for tied weights that are still the same after the merge."""
        if (layer := self._layer_around(own := self._names.get(name, name))) is None:
            return self._tensors.get(own)
        module = self._model.get_submodule(layer)
        return (module.tied_adapter or module) if isinstance(module, TrainableTokensLayer) else module
