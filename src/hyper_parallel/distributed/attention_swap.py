"""Swapping what attention saves for backward to the host, on any model and without `parallelize`."""

from contextlib import ExitStack, suppress
from itertools import pairwise

from torch import nn

from hyper_parallel.core.activation_memory import SwapManager
from hyper_parallel.core.activation_memory.swap import Module, SwapLayer, Swapping
from hyper_parallel.core.torch_private import is_compiled
from hyper_parallel.core.wrap import Order, wrap, wrappers_of
from hyper_parallel.distributed.activations.policies import attention_swap_policy, large_tensor_policy
from hyper_parallel.distributed.apply import plan_of
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.distributed.planning.planner import ShardingPlanner
from hyper_parallel.errors import ConfigError, ModelError, one_of
from hyper_parallel.models.analysis import find_blocks

__all__ = ["apply_attention_swap", "attention_swap_policy", "validate_attention_swap"]

_MODES = ("none", "attention")


def validate_attention_swap(
    activation_swap: str, *, activation_checkpoint: str | None = None, enable_compile: bool = False, pp_size: int = 1
) -> str:
    """Return the mode, or raise `ValueError` if it is unknown. Every combination with the others works."""
    if activation_swap not in _MODES:
        raise ConfigError(f"activation_swap={activation_swap!r} is not a mode. Use {one_of(map(repr, _MODES))}.")
    return activation_swap


def apply_attention_swap(model: Module, activation_swap: str) -> Module:
    """Make the attention modules of `model` swap, in place, and return it. After an error it is as it was.

    A module is wrapped on its own instance, so every parent of a shared one reaches the same wrapper.
    """
    if validate_attention_swap(activation_swap) == "none":
        return model
    found = _attention_modules(model)
    if not found:
        raise ConfigError(
            f"{type(model).__name__} has no attention module, such as self_attn, to swap. "
            "Use activation_swap='none', or swap_wrapper on the modules that save most."
        )
    modules = [module for module in found if not wrappers_of(module, Order.SWAP)]
    manager = SwapManager()
    with ExitStack() as undo:
        for module in modules:
            policy = large_tensor_policy if any(map(_runs_compiled, module.modules())) else attention_swap_policy
            undo.enter_context(wrap(module, Swapping(module, SwapLayer(policy, is_joint=True)), Order.SWAP))
        for current, following in pairwise(modules):
            manager.set_forward_prefetch_layer(current, following)
        undo.pop_all()
    return model


def _attention_modules(model: nn.Module) -> list[nn.Module]:
    """In the model's order, each once, and none that is inside another."""
    named = {
        child for parent in model.modules() if isinstance(child := getattr(parent, "self_attn", None), nn.Module)
    } | _planned_attention(model)
    inner = {each for module in named for each in module.modules() if each is not module}
    return [module for module in model.modules() if module in named - inner]


def _planned_attention(model: nn.Module) -> set[nn.Module]:
    """Under other names than `self_attn`."""
    try:
        if all(hasattr(block, "self_attn") for block in find_blocks(model).values()):
            return set()
    except ModelError:  # it is not a transformers model
        return set()
    return {
        model.get_submodule(f"{name}.{part}")
        for name, block in _plan(model).activations.blocks.items()
        for part in block.modules_of("attention")
    }


def _plan(model: nn.Module) -> Plan:
    with suppress(ConfigError):
        return plan_of(model)
    return ShardingPlanner().plan(model)


def _runs_compiled(module: nn.Module) -> bool:
    return is_compiled(module) or bool(wrappers_of(module, Order.COMPILE))
