"""This rank's part of a checkpoint, copied to the host so that training can go on."""

import mmap
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.manifest import Section
from hyper_parallel.core.buffers import aligned_offsets
from hyper_parallel.core.dtensor.layout import Layout, layout_of
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.core.optimizer.blocks import SCALES, Blocks
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.platform import get_platform

OptimizerState = Mapping[str, Mapping[str, Tensor]]
"""By parameter name. Each tensor is a scalar, the `SCALES` of 8-bit moments, or laid out as its parameter."""

_ALIGNMENT = 64


@dataclass(frozen=True)
class Part:
    """A box of a stock tensor, with its values."""

    section: Section
    name: str
    shape: tuple[int, ...]
    start: tuple[int, ...]
    values: Tensor
    may_be_elsewhere: bool = False
    """The tensor is in no process group, so only asking tells which other ranks have it."""


class Snapshots:
    """Each overwrites the one before, since fresh pages cost several times as much as the copy."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    @torch.no_grad()
    def take(self, model: nn.Module, optimizer_state: OptimizerState, left_out: Collection[str]) -> list[Part]:
        parts = [*_model_parts(model, optimizer_state, left_out), *_random_parts()]
        *offsets, size = aligned_offsets((part.values.nbytes for part in parts), _ALIGNMENT)
        if size > len(self._memory):
            self._memory = _in_huge_pages(size)
        copies = []
        for part, offset in zip(parts, offsets, strict=True):
            room = self._memory[offset : offset + part.values.nbytes].view(part.values.dtype).view(part.values.shape)
            copies.append(replace(part, values=room.copy_(part.values)))
        return copies


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, each under its first name."""
    return {names[0]: tensor for tensor, names in names_by_tensor(model.state_dict(keep_vars=True)).items()}


def random_states() -> dict[str, Tensor]:
    """Of the generators that dropout draws from on this rank, by type of device."""
    platform = get_platform()
    return dict(zip(("cpu", platform.device_type), platform.random_state(), strict=False))


def _model_parts(model: nn.Module, optimizer_state: OptimizerState, left_out: Collection[str]) -> Iterator[Part]:
    for name, tensor in named_tensors(model).items():
        layout = layout_of(tensor)
        if name in left_out or not _is_own_turn(name, layout):
            continue
        is_loose = not (layout.split_over or layout.copied_over)
        states = dict(optimizer_state.get(name, {}))
        if SCALES in states:
            blocks = Blocks(layout)
            first, scales = blocks.part_to_save(states.pop(SCALES), get_platform().device)
            if scales.numel():
                yield Part("optimizer", f"{name}.{SCALES}", (2, blocks.count), (0, first), scales, is_loose)
        for box in layout.boxes:
            if not box.is_primary or 0 in box.size:
                continue
            yield Part("weights", name, layout.shape, box.stock_start, local_of(tensor)[box.in_local], is_loose)
            for key, state in states.items():
                if state.ndim:
                    values = local_of(state)[box.in_local]
                    yield Part("optimizer", f"{name}.{key}", layout.shape, box.stock_start, values, is_loose)
                elif not any(box.stock_start):  # a scalar goes with its parameter's first box
                    yield Part("optimizer", f"{name}.{key}", (), (), local_of(state), is_loose)


def _random_parts() -> Iterator[Part]:
    """One row for each rank."""
    platform = get_platform()
    for device, state in random_states().items():
        yield Part("random", device, (platform.get_world_size(), len(state)), (platform.get_rank(), 0), state[None])


def _is_own_turn(name: str, layout: Layout) -> bool:
    """Ranks that hold the same boxes share the work of writing."""
    lot = zlib.crc32(name.encode())
    for group in layout.copied_over:
        lot, writer = divmod(lot, group.size())
        if writer != group.rank():
            return False
    return True


def _in_huge_pages(size: int) -> Tensor:
    """They take a fraction of the time to touch for the first time."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
