"""Running a model on this rank's tokens of a micro-batch."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from hyper_parallel.core.nested import map_tensors
from hyper_parallel.distributed.context_parallel.interface import Attention, attention_replaced
from hyper_parallel.distributed.context_parallel.ring import balanced_chunks, ring_attention
from hyper_parallel.distributed.context_parallel.sequence import Sequence
from hyper_parallel.distributed.context_parallel.tiles import Tile, find_tiles
from hyper_parallel.distributed.context_parallel.ulysses import to_own_heads, to_own_tokens
from hyper_parallel.models.batch import MicroBatch


@contextmanager
def own_tokens(model: nn.Module, batch: MicroBatch, group: ProcessGroup, mode: str) -> Iterator[MicroBatch]:
    """This rank's part of `batch`. Run its forward, and the backward that may repeat it, inside the block."""
    sequence = Sequence.of(batch, multiple_of=2 * group.size())
    attention = SplitAttention(sequence, group, mode)
    with attention_replaced(model, attention), _rotary_tables_for(model, int(sequence.positions.max())):
        yield sequence.part(attention.chunks_of(group.rank()))


class SplitAttention:
    """Attention over the whole `sequence`, for the queries of this rank. Without a `group` it has them all."""

    def __init__(self, sequence: Sequence, group: ProcessGroup | None, mode: str) -> None:
        self._sequence = sequence
        self._ring = group if mode == "ring" else None
        self._trading = group if mode == "ulysses" else None
        self._tiles: dict[Any, list[list[Tile]]] = {}

    def chunks_of(self, rank: int) -> list[range]:
        if self._ring is not None:
            return balanced_chunks(len(self._sequence), self._ring.size(), rank)
        size = len(self._sequence) // (1 if self._trading is None else self._trading.size())
        return [range(rank * size, (rank + 1) * size)]

    def __call__(self, call: Attention) -> Tensor:
        query, key, value, sinks, group = call.query, call.key, call.value, call.sinks, self._trading
        if group is not None:
            query, key, value = (to_own_heads(each, group) for each in (query, key, value))
            sinks = None if sinks is None else sinks.chunk(group.size())[group.rank()]
        output = ring_attention(query, key, value, sinks, call.kernel, self._tiles_for(call), self._ring)
        return output if group is None else to_own_tokens(output, group)

    def _tiles_for(self, call: Attention) -> list[list[Tile]]:
        sequence, ring = self._sequence, self._ring
        can_fuse = call.kernel.can_fuse(call.query.size(-1), call.value)
        if (call.mask, can_fuse) not in self._tiles:
            owners = [[range(len(sequence))]]
            if ring is not None:
                owners = [self.chunks_of((ring.rank() - step) % ring.size()) for step in range(ring.size())]
            first_keys = sequence.first_keys(call.mask, call.query.device)
            self._tiles[call.mask, can_fuse] = [
                find_tiles(owners[0], keys, sequence.document_starts, first_keys, can_fuse) for keys in owners
            ]
        return self._tiles[call.mask, can_fuse]


@contextmanager
def _rotary_tables_for(model: nn.Module, last_position: int) -> Iterator[None]:
    """Some rotary embeddings choose their frequencies by the last position, so every rank is shown that one too."""

    def extend(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_floating_point() else functional.pad(tensor, (0, 1), value=last_position)

    def extend_positions(_module: nn.Module, *arguments: Any) -> Any:
        return map_tensors(extend, arguments)

    def trim_tables(_module: nn.Module, _args: Any, tables: Any) -> Any:
        return map_tensors(lambda table: table[..., :-1, :], tables)

    with ExitStack() as hooks:
        for module in model.modules():
            if re.search("dynamic|longrope", str(vars(module).get("rope_type"))):
                hooks.enter_context(module.register_forward_pre_hook(extend_positions, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(trim_tables))
        yield
