"""The values that transformers gives a new model, drawn a piece at a time so that nobody holds it whole."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hyper_parallel.errors import ModelError
from hyper_parallel.models.structure import find_blocks
from hyper_parallel.models.transformers_private import initialise_module
from hyper_parallel.platform import Platform


def draw_initial_values(
    model: PreTrainedModel, names: Collection[str], seed: int, platform: Platform
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors for those `names` of a meta `model`. They depend on the seed alone, not on the rank or layout."""
    left = {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in names}
    modules = list(_children_first(model, "", model))
    for piece in (*(f"{name}." for name in find_blocks(model)), ""):
        tensors = {name: left.pop(name) for name in list(left) if name.startswith(piece)}
        if not tensors:
            continue
        with given_memory(tensors, platform), platform.seeded(seed_for(piece, seed)), torch.no_grad():
            # A module may initialise what is inside it, as GPT-2's attention rescales its output projection.
            for prefix, module, owner in modules:
                if prefix.startswith(piece) or piece.startswith(prefix):
                    initialise_module(owner, module)
            values = {name: tensor.data for name, tensor in tensors.items()}
        for name, value in values.items():
            if value.is_floating_point() and value.isnan().any():
                raise ModelError(
                    f"{type(model).__name__} does not initialise {name} in _init_weights, so it cannot be built "
                    "on the meta device. Build it yourself and pass it to parallelize."
                )
            yield name, value


def seed_for(name: str, seed: int) -> int:
    return zlib.crc32(f"{seed}:{name}".encode())


@contextmanager
def given_memory(tensors: Mapping[str, Tensor], platform: Platform) -> Iterator[None]:
    """Let meta tensors be real ones for a while, full of NaN so that what nothing writes to shows."""
    others = []
    for tensor in tensors.values():
        real = torch.full_like(tensor.detach(), torch.nan if tensor.is_floating_point() else 0, device=platform.device)
        others.append(nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real)
        torch.utils.swap_tensors(tensor, others[-1])
    try:
        yield
    finally:
        for tensor, other in zip(tensors.values(), others, strict=True):
            torch.utils.swap_tensors(tensor, other)


def _children_first(module: nn.Module, prefix: str, owner: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    owner = module if isinstance(module, PreTrainedModel) else owner
    for name, child in module.named_children():
        yield from _children_first(child, f"{prefix}{name}.", owner)
    yield prefix, module, owner
