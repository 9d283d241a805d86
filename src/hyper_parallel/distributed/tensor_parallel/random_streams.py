"""Dropout under `tp`, as in Megatron-LM (arXiv 1909.08053, appendix B.2).

What all ranks compute alike draws from a stream that they share, so that it stays alike. Heads, features and tokens
that only one rank has draw from that rank's own.

A switch seeds the default generators from their last seed, and keeps nothing elsewhere. So whatever saves and restores
those, as recomputation and checkpoints do, has all that there is.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from hyper_parallel.core.communication.collectives import broadcast_over
from hyper_parallel.core.modules import has_dropout
from hyper_parallel.distributed.plan import Plan, Region
from hyper_parallel.models.projections import find_projections
from hyper_parallel.platform import get_platform

# A seed is `stream * _KEYS + (key + stream * _SPREAD) % _KEYS`, since the CPU's generator reads only its low 32 bits.
_KEYS = 2**53
_SPREAD = 0x9E3779B97F4A7C15
_MULTIPLIER = 6364136223846793005  # of Knuth's linear congruential generator
_SHARED = 0


def separate_random_streams(
    model: nn.Module, plan: Plan, regions: Iterable[tuple[nn.Module, Region]], group: ProcessGroup
) -> None:
    """A switch ends a compiled graph, so there is one only where something may be drawn."""
    _agree_on_seed(group)
    if not has_dropout(model):
        return
    model.register_forward_pre_hook(lambda module, _: _agree_on_seed(group) if module.training else None)
    own, shared = _Switch(model, group.rank() + 1), _Switch(model, _SHARED)
    regions = [(owner, region) for owner, region in regions if region.kind not in ("embedding", "head", "column")]
    exits = {owner.get_submodule(region.exit) for owner, region in regions}
    for owner, region in regions:
        last, layers = owner.get_submodule(region.exit), {name: each.module for name, each in find_projections(owner)}
        draws_inside = has_dropout(owner, except_in=layers.values())
        for name, layer in layers.items() if draws_inside else ():
            if layer not in exits and has_dropout(layer):  # an adapter, whose input is whole
                layer.register_forward_pre_hook(shared)
            if layer not in exits and any(split.startswith(f"{name}.") for split in region.splits):
                layer.register_forward_hook(own)
        if has_dropout(last):
            last.register_forward_pre_hook(own)
        if draws_inside or has_dropout(last):
            last.register_forward_hook(shared)
    if plan.strategy.sp:
        _switch_for_own_tokens(model, plan, own, shared)


def _switch_for_own_tokens(model: nn.Module, plan: Plan, own: "_Switch", shared: "_Switch") -> None:
    for name in plan.blocks:
        block = model.get_submodule(name)
        with_all_tokens = [model.get_submodule(each) for each in plan.whole_sequence if each.startswith(f"{name}.")]
        if has_dropout(block, except_in=with_all_tokens):
            block.register_forward_pre_hook(own)
            block.register_forward_hook(shared)
            for module in with_all_tokens:
                module.register_forward_pre_hook(shared, prepend=True)
                module.register_forward_hook(own)


class _Switch:
    """A hook, before or after a forward."""

    def __init__(self, model: nn.Module, stream: int) -> None:
        self._model, self._stream = model, stream

    @torch.compiler.disable
    def __call__(self, *_: Any) -> None:
        if self._model.training:
            left, spread = divmod(torch.initial_seed(), _KEYS)
            key = (spread - left * _SPREAD) * _MULTIPLIER + 1
            get_platform().seed(self._stream * _KEYS + (key + self._stream * _SPREAD) % _KEYS)


def _agree_on_seed(group: ProcessGroup) -> None:
    seed = torch.randint(2**62, (), device="cpu")
    broadcast_over(seed, [group])
    torch.manual_seed(int(seed))
