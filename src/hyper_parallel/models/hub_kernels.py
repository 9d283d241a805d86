"""transformers' `use_kernels`, which sets the forward of some layers anew at each `train()` and `eval()`.

That fetches kernels from the Hub. A layer that `wrap` has wrapped takes none.
"""

import logging
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

from torch import nn
from transformers import PreTrainedModel

from hyper_parallel.errors import ConfigError
from hyper_parallel.models.transformers_private import (
    asked_for_hub_kernels,
    environment_asks_for_hub_kernels,
    forget_kernel_mode,
    layers_with_hub_kernels,
    turn_off_hub_kernels,
)
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)


def settle_hub_kernels(model: nn.Module, is_split: bool = False) -> None:
    """Call before any forward is wrapped. Kernels that the user asked for return at the next change of mode.

    Args:
        is_split: Whether layers will be split over ranks, which a kernel for the module around them would not know.
    """
    for stock in _using_kernels(model):
        had_kernels = _remove_kernels(stock)
        if asked_for_hub_kernels(stock):
            forget_kernel_mode(stock)
            vars(stock)["train"] = partial(_train, stock, is_split)
            continue
        turn_off_hub_kernels(stock)
        if get_platform().get_rank() == 0:
            level = logging.WARNING if had_kernels else logging.INFO
            logger.log(level, "%s runs without kernels from the Hub. USE_HUB_KERNELS=1 asks for them.", _name(stock))


def settle_hub_kernels_once(model: nn.Module) -> None:
    """For `fully_shard`, which `parallelize` calls too, when it has settled them for its own layout."""
    if any("train" not in vars(stock) for stock in _using_kernels(model)):
        settle_hub_kernels(model)


def without_hub_kernels(model: nn.Module) -> nn.Module:
    """In place, for a copy that is to run on the CPU."""
    for stock in _using_kernels(model):
        _remove_kernels(stock)
        turn_off_hub_kernels(stock)
    return model


def import_bitsandbytes_without_its_kernel() -> None:
    """peft imports it for any adapter. With AVX512-BF16, that fetches a kernel for 4-bit inference on the CPU."""
    if find_spec("bitsandbytes") and find_spec("kernels") and not environment_asks_for_hub_kernels():
        with mock.patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
            import_module("bitsandbytes")


def _using_kernels(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel) and module.use_kernels]


def _remove_kernels(stock: PreTrainedModel) -> bool:
    layers = layers_with_hub_kernels(stock)
    for layer in layers:
        del vars(layer)["forward"]
    return bool(layers)


def _train(stock: PreTrainedModel, is_split: bool, mode: bool = True) -> PreTrainedModel:
    type(stock).train(stock, mode)
    for layer in layers_with_hub_kernels(stock) if is_split else ():
        if any(param.ndim > 1 for param in layer.parameters()):
            raise ConfigError(
                f"The Hub's kernel for {_name(layer)} knows nothing of tp, cp or ep. "
                "Load the model with use_kernels=False, or only shard it."
            )
    return stock


def _name(module: nn.Module) -> str:
    return type(module).__name__
