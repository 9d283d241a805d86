"""Every private name of peft that this package uses. A new release is checked against this file."""

from collections.abc import Iterator
from contextlib import contextmanager

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn


def adapter_layers(model: nn.Module) -> dict[str, BaseTunerLayer | AuxiliaryTrainingWrapper]:
    """The modules that can run as if the model had no adapters."""
    kinds = BaseTunerLayer, AuxiliaryTrainingWrapper
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def first_factor_takes_last_dim(adapter: nn.Module) -> bool:
    """Of a stack of experts. Older releases give it the middle one, however the experts are laid out."""
    return getattr(adapter, "_did_swap_in_out_features", False)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """peft's own `disable_adapter` also freezes them, and afterwards thaws even those that were frozen before."""
    were_on = [layer for layer in adapter_layers(model).values() if not layer.disable_adapters]
    for layer in were_on:
        vars(layer)["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer in were_on:
            vars(layer)["_disable_adapters"] = False
