"""Ring attention (Liu et al., 2023): queries stay, and keys and values travel while each rank computes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.collectives import Transfer, pass_along
from hyper_parallel.distributed.context_parallel.tiles import Kernel, Tile


def balanced_chunks(length: int, ranks: int, rank: int) -> list[range]:
    """One early chunk and one late one, so that under a causal mask all ranks have as much to do."""
    size = length // (2 * ranks)
    return [range(index * size, (index + 1) * size) for index in (rank, 2 * ranks - 1 - rank)]


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    kernel: Kernel,
    tiles: Sequence[Sequence[Tile]],
    group: ProcessGroup | None,
) -> Tensor:
    """`tiles[step]` are for the keys of the rank that many places back. Without a `group` there is one step."""
    with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
        keys_and_values = torch.cat([key.to(value.dtype), value], -1)
        return _RingAttention.apply(query.to(value.dtype), keys_and_values, sinks, kernel, tiles, group)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys_and_values: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        tiles: Sequence[Sequence[Tile]],
        group: ProcessGroup | None,
    ) -> Tensor:
        value_width = keys_and_values.size(-1) - query.size(-1)
        output = query.new_zeros(*query.shape[:-1], value_width, dtype=torch.float32)
        log_sum = query.new_full(query.shape[:-1], -torch.inf, dtype=torch.float32)
        if sinks is not None:  # a key with a learned score and no value
            log_sum.copy_(sinks[:, None])
        ctx.saved_by_kernel = []
        for step_tiles, visiting in zip(tiles, _circulate(keys_and_values, group), strict=True):
            for tile in step_tiles:
                part, part_log_sum, *saved = kernel.forward(tile, *_operands(tile, query, visiting))
                ctx.saved_by_kernel.append(saved)
                earlier = log_sum[:, :, tile.queries]
                output[:, :, tile.queries].lerp_(part.float(), (part_log_sum - earlier).sigmoid()[..., None])
                earlier.copy_(torch.logaddexp(earlier, part_log_sum))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, keys_and_values, sinks, output, log_sum)
        ctx.kernel, ctx.tiles, ctx.group = kernel, tiles, group
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, keys_and_values, sinks, output, log_sum = ctx.saved_tensors
        d_output, saved = d_output.contiguous(), iter(ctx.saved_by_kernel)
        d_query = torch.zeros_like(query, dtype=torch.float32)
        # The gradient of some keys follows them round the ring one step behind, and ends at their owner.
        arrived, transfer = torch.zeros_like(keys_and_values, dtype=torch.float32), Transfer()
        for step_tiles, visiting in zip(ctx.tiles, _circulate(keys_and_values, ctx.group), strict=True):
            d_visiting = torch.zeros_like(arrived)
            for tile in step_tiles:
                rows = [each[:, :, tile.queries] for each in (d_output, output, log_sum)]
                operands = [rows[0], *_operands(tile, query, visiting), *rows[1:]]
                parts = ctx.kernel.backward(tile, operands, next(saved))
                for total, part in zip(_operands(tile, d_query, d_visiting), parts, strict=True):
                    total += part
            transfer.wait()
            d_visiting += arrived
            if ctx.group is None:
                arrived = d_visiting
            else:
                transfer = pass_along(d_visiting, arrived, ctx.group)
        transfer.wait()
        d_sinks = None
        if sinks is not None:
            d_sinks = -((sinks[:, None] - log_sum).exp() * (d_output.float() * output).sum(-1)).sum((0, 2))
        return d_query, arrived, d_sinks, None, None, None


def _operands(tile: Tile, query: Tensor, keys_and_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    both, width = keys_and_values[:, :, tile.keys], query.size(-1)
    return query[:, :, tile.queries], both[..., :width], both[..., width:]


def _circulate(own: Tensor, group: ProcessGroup | None) -> Iterator[Tensor]:
    """Each rank's tensor in turn, with the next one arriving while the caller works."""
    visiting = own.contiguous()
    if group is not None:
        for _ in range(group.size() - 1):
            arriving = torch.empty_like(visiting)
            transfer = pass_along(visiting, arriving, group)
            yield visiting
            transfer.wait()
            visiting = arriving
    yield visiting
