"""Training without a model's dropout."""

import copy
from typing import Any

from torch import nn

from hyper_parallel.models.building.config_checks import DROPOUT
from hyper_parallel.models.structure import configs_of

_ATTRIBUTE = "_hyper_parallel_dropout"
_LAYERS = nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout


def disable_dropout(stock: nn.Module) -> None:
    """In place, before it has adapters. Attention and others drop by a number of their own, or of their config."""
    for module in stock.modules():
        if isinstance(module, _LAYERS):
            module.p = 0.0
        vars(module).update(dict.fromkeys(_rates(module), 0.0))
    vars(stock)[_ATTRIBUTE] = [(config, _rates(config)) for config in configs_of(stock)]
    for config, rates in vars(stock)[_ATTRIBUTE]:
        vars(config).update(dict.fromkeys(rates, 0.0))


def config_with_dropout(stock: Any) -> Any:
    """The config to save: what `disable_dropout` has changed is as it was."""
    if _ATTRIBUTE not in vars(stock):
        return stock.config
    config, changed = copy.deepcopy((stock.config, vars(stock)[_ATTRIBUTE]))
    for part, rates in changed:
        vars(part).update(rates)
    return config


def _rates(holder: Any) -> dict[str, float]:
    return {name: rate for name, rate in vars(holder).items() if isinstance(rate, float) and DROPOUT.fullmatch(name)}
