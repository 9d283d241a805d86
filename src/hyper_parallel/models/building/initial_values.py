"""The values that transformers gives a new model, drawn a piece at a time so that nobody holds it whole."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from hyper_parallel.core.modules import enclosing
from hyper_parallel.errors import ModelError
from hyper_parallel.models.structure import find_blocks
from hyper_parallel.models.transformers_private import initialise_module
from hyper_parallel.platform import Platform, get_platform

_SMALL_PARAMETER = 2**20


def draw_initial_values(
    model: PreTrainedModel, names: Collection[str], seed: int, platform: Platform, wanted: Container[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors for those `names` of a meta `model`. They depend on the seed alone, not on the rank or layout.

    A piece's tensors draw from one generator, so a rank that needs only some names those as `wanted`.
    """
    blocks = find_blocks(model)
    pieces: dict[str, dict[str, Tensor]] = {block: {} for block in (*blocks, "")}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in names:
            pieces[enclosing(name, blocks) or ""][name] = tensor
    modules, by_block = list(_children_first(model, "", model)), defaultdict(list)
    for each in modules:
        by_block[enclosing(each[0], blocks)].append(each)
    constructed: dict[str, Tensor] = {}
    for block, tensors in pieces.items():
        if not (own := [name for name in tensors if wanted is None or name in wanted]):
            continue
        piece = block and f"{block}."
        # A module may initialise what is inside it, as GPT-2's attention rescales its output projection.
        around = [each for each in by_block[None] if piece.startswith(each[0])]
        with given_memory(tensors, platform), platform.seeded(seed_for(piece, seed)), torch.no_grad():
            for _, module, owner in (*by_block[block], *around) if block else modules:
                initialise_module(owner, module)
            values = {name: tensors[name].data for name in own}
        for name, value in values.items():
            if _is_unwritten(value):
                constructed = constructed or _as_constructed(model, seed)
                if constructed[name].is_meta:
                    raise ModelError(
                        f"{type(model).__name__} does not initialise {name} in _init_weights, so it cannot be built "
                        "on the meta device. Build it yourself and pass it to parallelize."
                    )
                value.copy_(constructed[name].detach())
            yield name, value


def seed_for(name: str, seed: int) -> int:
    return zlib.crc32(f"{seed}:{name}".encode())


@contextmanager
def given_memory(tensors: Mapping[str, Tensor], platform: Platform) -> Iterator[None]:
    """Let meta tensors be real ones for a while, marked so that what nothing writes to shows."""
    others = []
    for tensor in tensors.values():
        real = _unwritten(tensor, platform.device)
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


def _unwritten(like: Tensor, device: torch.device) -> Tensor:
    if like.is_floating_point() or like.is_complex():
        return torch.full(like.shape, torch.nan, dtype=like.dtype, device=device)
    return (torch.arange(like.numel(), device=device) % 3 * 101).to(like.dtype).view(like.shape)


def _is_unwritten(value: Tensor) -> bool:
    if value.is_floating_point() or value.is_complex():
        return bool(value.isnan().any())
    return value.numel() > 0 and value.equal(_unwritten(value, value.device))


def _as_constructed(model: PreTrainedModel, seed: int) -> dict[str, Tensor]:
    """Buffers and small parameters as `__init__` leaves them. Remote code often sets them nowhere else."""

    def drop_if_large(_module: nn.Module, _name: str, param: nn.Parameter) -> Any:
        is_large = param.numel() > _SMALL_PARAMETER and not param.is_meta
        return nn.Parameter(param.to("meta"), param.requires_grad) if is_large else None

    with (
        torch.device("cpu"),
        get_platform("cpu").seeded(seed),
        register_module_parameter_registration_hook(drop_if_large),
    ):
        built = type(model)(copy.deepcopy(model.config))
    return dict((*built.named_parameters(remove_duplicate=False), *built.named_buffers(remove_duplicate=False)))
