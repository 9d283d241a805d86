"""Making a region's modules communicate, through hooks on those instances alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hyper_parallel.core.collectives import summed
from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.core.nested import map_tensors
from hyper_parallel.distributed.tensor_parallel import transfers
from hyper_parallel.distributed.tensor_parallel.region import Region
from hyper_parallel.distributed.tensor_parallel.sizes import set_sizes
from hyper_parallel.distributed.tensor_parallel.transfers import Move
from hyper_parallel.models.hollow import with_first_tensor
from hyper_parallel.models.projections import Projection, as_projection


def connect_region(
    owner: nn.Module, region: Region, group: ProcessGroup, gather: Move | None = None, scatter: Move | None = None
) -> None:
    """`gather` and `scatter` replace the usual entry and exit, for a region that begins and ends on split tokens."""
    set_sizes(owner, region.sizes)
    for name, split in region.wide_norms.items():
        _widen_norm(owner.get_submodule(name), split, group)
    main_split = next(iter(region.splits.values()))
    if region.kind == "embedding":
        _connect_embedding(owner, main_split, group)
        return
    if region.kind in ("column", "head"):
        _connect_lone_column(owner, main_split, group)
        return

    if region.kind == "row":
        own_length = main_split.local_length(group.rank())
        before_forward(owner, lambda whole: transfers.split_along(whole, -1, group)[..., :own_length])
    elif gather:
        before_forward(owner, gather)
    else:
        enter = partial(map_tensors, partial(transfers.enter_region, group=group))
        for name in region.entries:
            owner.get_submodule(name).register_forward_pre_hook(
                lambda _, *arguments: enter(arguments), with_kwargs=True
            )
    last, leave = owner.get_submodule(region.exit), scatter or partial(transfers.sum_parts, group=group)
    if row := as_projection(last):
        _connect_row(row, leave)
    else:
        after_forward(last, leave)


def before_forward(module: nn.Module, move: Move) -> None:
    """Before the module's other hooks, so that a later call wraps an earlier one."""
    module.register_forward_pre_hook(lambda _, *both: with_first_tensor(move, both), with_kwargs=True, prepend=True)


def after_forward(module: nn.Module, move: Move) -> None:
    module.register_forward_hook(lambda _module, _args, output: with_first_tensor(move, output))


def _connect_row(row: Projection, leave: Move) -> None:
    def sum_then_add_bias(partial_sum: Tensor) -> Tensor:
        total, bias = leave(partial_sum), row.base.bias
        return total if bias is None else total + bias.to(total.dtype)

    vars(row.base)["forward"] = row.product
    after_forward(row.module, sum_then_add_bias)


def _connect_lone_column(layer: nn.Module, split: Split, group: ProcessGroup) -> None:
    # Not hooks: the chunked loss replaces a head's forward, and with it this gather of the logits.
    own_part: Callable[[Tensor], Tensor] = layer.forward

    def forward(inputs: Tensor) -> Tensor:
        return transfers.gather_along(own_part(transfers.enter_region(inputs, group)), -1, split.length, group)

    vars(layer)["forward"] = forward


def _connect_embedding(embedding: Any, split: Split, group: ProcessGroup) -> None:
    ((start, size),) = split.ranges[group.rank()]
    if embedding.padding_idx is not None:
        embedding.padding_idx = embedding.padding_idx - start if 0 <= embedding.padding_idx - start < size else None
    look_up = embedding.forward

    def forward(input_ids: Tensor) -> Tensor:
        is_elsewhere = (input_ids < start) | (input_ids >= start + size)
        is_elsewhere &= (input_ids >= 0) & (input_ids < split.length)  # so that a wrong id still fails
        own = look_up((input_ids - start).masked_fill(is_elsewhere, 0))
        return transfers.sum_parts(own.masked_fill(is_elsewhere[..., None], 0), group)

    vars(embedding)["forward"] = forward


def _widen_norm(norm: nn.Module, split: Split, group: ProcessGroup) -> None:
    """Every rank normalises all features and keeps its own."""
    pieces = [piece for piece in split.pieces(group.rank()) if piece.is_primary]
    add_up = partial(summed, group=group)

    def gather(own: Tensor) -> Tensor:
        placed = own.new_zeros(*own.shape[:-1], split.length) + 0 * own[..., :1]  # a rank may have only copies
        for start, local_start, size, _ in pieces:
            placed[..., start : start + size] = own[..., local_start : local_start + size]
        return transfers.paired(placed, add_up, add_up)

    before_forward(norm, gather)
    after_forward(norm, partial(split.take, rank=group.rank()))
