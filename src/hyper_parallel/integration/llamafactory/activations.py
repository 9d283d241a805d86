"""`activation_mode`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from hyper_parallel.core.activation_memory import CheckpointPolicy, SwapManager, checkpoint_wrapper, swap_wrapper
from hyper_parallel.core.wrap import Order, wrappers_of
from hyper_parallel.distributed.activations.policies import products_policy
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.fsdp_plugin import is_checkpointed_by_accelerate
from hyper_parallel.integration.llamafactory.arguments import HyperParallelArguments
from hyper_parallel.models.structure import configs_of


def install_activation_mode(model: nn.Module, block_names: Sequence[str], hp_args: HyperParallelArguments) -> None:
    mode, blocks = hp_args.activation_mode, [model.get_submodule(name) for name in block_names]
    if mode == "none":
        return
    if not blocks:
        raise ConfigError(f"activation_mode={mode} acts on blocks, and {type(model).__name__} has none. Use none.")
    if is_checkpointed_by_accelerate(model) or wrappers_of(blocks[0], Order.RECOMPUTE):
        if mode == "swap":
            raise ConfigError("activation_mode=swap recomputes by itself. Turn off fsdp_activation_checkpointing.")
        return
    for block in blocks:
        if mode == "recompute":
            checkpoint_wrapper(block)
        elif hp_args.activation_swap_inputs:
            swap_wrapper(checkpoint_wrapper(block, products_policy), group_swap=True)
        else:
            checkpoint_wrapper(block, _swap_products)
        if getattr(block, "gradient_checkpointing", False):  # transformers' own would run it a third time
            vars(block)["gradient_checkpointing"] = False
    for current, following in pairwise(blocks if mode == "swap" else ()):
        SwapManager().set_forward_prefetch_layer(current, following)
    for config in configs_of(model):
        if getattr(config, "use_cache", False):
            config.use_cache = False


def _swap_products(*call: Any, **options: Any) -> CheckpointPolicy:
    decision = products_policy(*call, **options)
    return CheckpointPolicy.MUST_SWAP if decision is CheckpointPolicy.MUST_SAVE else decision
