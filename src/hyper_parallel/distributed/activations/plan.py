"""What each block recomputes and swaps, as plain data."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict
from torch import nn

from hyper_parallel.config import MemoryConfig
from hyper_parallel.config.memory import BlockPart, BlockRecompute
from hyper_parallel.distributed.activations.parts import Parts, find_parts
from hyper_parallel.distributed.tensor_parallel.region import Region
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.analysis.structure import enclosing, stock_model


class BlockActivations(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    parts: Parts
    """The block's modules of each kind, by their names within it."""
    recompute: Literal["none", "selective", "full"] | tuple[BlockPart, ...] = "none"
    """`selective` keeps the results of matrix products and fused attention."""
    swap: Literal["none", "attention", "block"] = "none"
    """Whose saved tensors go to the host. A block that is recomputed as a whole is also swapped as a whole."""

    def modules_of(self, *kinds: BlockPart) -> list[str]:
        """The outermost modules of these kinds: a norm inside attention goes with it."""
        names = [name for kind in kinds for name in self.parts[kind]]
        return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


class ActivationPlan(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    blocks: dict[str, BlockActivations] = {}


def plan_activations(
    model: nn.Module, blocks: Sequence[str], regions: Sequence[tuple[str, Region]], memory: MemoryConfig
) -> ActivationPlan:
    architecture = type(stock_model(model)).__name__
    for key in ("recompute", "swap"):
        if not blocks and getattr(memory, key) not in ("auto", "none"):
            raise ConfigError(f"{memory.setting(key)} acts on blocks, and {architecture} has none. Use none.")
    within: dict[str, list[tuple[str, Region]]] = {name: [] for name in blocks}
    for owner, region in regions:
        if block := enclosing(owner, within):
            within[block].append((owner, region))
    planned = {
        name: _plan_block(find_parts(model, name, within[name]), recompute, memory.swap)
        for name, recompute in zip(blocks, memory.recompute_by_block(len(blocks)), strict=True)
    }
    _refuse_missing_parts(planned, memory, architecture)
    return ActivationPlan(blocks={name: _without_missing_parts(block) for name, block in planned.items()})


def _plan_block(parts: Parts, recompute: BlockRecompute, swap: str) -> BlockActivations:
    block = BlockActivations(parts=parts, recompute=recompute)
    if swap == "attention" and parts["attention"]:
        # Attention that is recomputed keeps nothing itself. What is kept for it is what the block keeps.
        return block.model_copy(update={"swap": "block" if recompute in ("selective", "full") else "attention"})
    return block.model_copy(update={"swap": "block" if swap == "blocks" else "none"})


def _without_missing_parts(block: BlockActivations) -> BlockActivations:
    """In a hybrid model, only some blocks have attention."""
    if isinstance(block.recompute, str):
        return block
    return block.model_copy(update={"recompute": tuple(k for k in block.recompute if block.parts[k]) or "none"})


def _refuse_missing_parts(blocks: Mapping[str, BlockActivations], memory: MemoryConfig, architecture: str) -> None:
    if memory.swap == "attention" and all(block.swap == "none" for block in blocks.values()):
        raise ConfigError(f"memory.swap=attention found no attention module in {architecture}. Use memory.swap=blocks.")
    asked = [
        (kind, block) for block in blocks.values() if isinstance(block.recompute, tuple) for kind in block.recompute
    ]
    found = {kind for kind, block in asked if block.parts[kind]}
    if missing := [kind for kind, _ in asked if kind not in found]:
        raise ConfigError(
            f"{memory.setting('recompute')} names {missing[0]}, but those blocks of {architecture} have no "
            f"{missing[0]} module. Leave it out, or use selective or full."
        )
