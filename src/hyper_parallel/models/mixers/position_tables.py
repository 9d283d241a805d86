"""Giving each document the rotary tables that it would have alone.

Some tables, such as those of longrope and dynamic NTK, choose the frequencies of all tokens by the largest position in
the forward, and may remember it for the next. Whether one does, and from which position on, is measured as rows come.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from hyper_parallel.batch import Batch
from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.models.structure import find_blocks, outside_towers
from hyper_parallel.models.transformers_private import forget_longest_row
from hyper_parallel.platform import get_platform

_ATTRIBUTE = "_hyper_parallel_position_tables"
_POSITIONS = "position_ids"

Tables = Callable[[Tensor], Any]
"""From positions to one or more tensors of shape `[..., tokens, features]`."""


@dataclass(frozen=True)
class Spans:
    """The tensors have a number for each token of a forward, and are on the host."""

    last: Tensor
    """The last position of its document, or -1 on padding."""
    skipped: Tensor
    """How much of its position counts only the padding before it."""
    largest: int
    """Of all positions, with the padding's."""
    is_part: bool = False
    """Whether other ranks have the rest of the documents."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        skipped = (~batch.is_real).cumprod(1).sum(1, keepdim=True).expand_as(batch.is_real) * (
            batch.position_ids is None
        )
        starts, own = batch.document_starts, (batch.positions - skipped) * batch.is_real
        last = own.new_zeros(own.numel()).scatter_reduce(0, starts.flatten(), own.flatten(), "amax")[starts]
        return cls(last.masked_fill(~batch.is_real, -1), skipped, int(batch.positions.max()))

    @classmethod
    def of_longest(cls, batch: Batch) -> Self:
        """As in the stock forward, where the longest document decides for all."""
        largest, zeros = int((batch.positions * batch.is_real).max()), torch.zeros_like(batch.input_ids)
        return cls(zeros + largest, zeros, largest)

    def select(self, places: Tensor) -> Self:
        """Those of one rank's tokens."""
        last, skipped = (each.flatten()[places] for each in (self.last, self.skipped))
        return replace(self, last=last.masked_fill(places < 0, -1), skipped=skipped * (places >= 0), is_part=True)


def is_position_table(module: nn.Module) -> bool:
    return (
        not any(True for _ in (*module.children(), *module.parameters()))
        and any(buffer.is_floating_point() for buffer in module.buffers())
        and _POSITIONS in inspect.signature(module.forward).parameters
    )


@contextmanager
def tables_by_document(model: nn.Module, spans: Spans) -> Iterator[None]:
    """For the tables outside the blocks, which are neither compiled nor recomputed."""
    if _ATTRIBUTE not in vars(model):
        in_blocks = {module for block in find_blocks(model).values() for module in block.modules()}
        outside = (module for module in outside_towers(model) if module not in in_blocks)
        vars(model)[_ATTRIBUTE] = [_Table(module) for module in outside if is_position_table(module)]
    with ExitStack() as undo:
        for table in vars(model)[_ATTRIBUTE]:
            undo.enter_context(wrap(table.module, partial(table.run, spans), Order.STEP))
        yield


def longest_with_short_tables(model: nn.Module) -> int | None:
    """The most tokens that a document is known to have with the tables of the shortest. `None` without any tables."""
    known = (each.above for table in vars(model).get(_ATTRIBUTE, ()) for each in table.thresholds.values())
    return min((last + 1 for last in known), default=None)


@dataclass
class _Threshold:
    """What is known of the last position from which a document's tables differ from those of the shortest.

    Once some differ, it is found by bisection.
    """

    above: int = 1
    at_most: float = math.inf

    def is_reached(self, last: int, tables_of: Tables, like: Tensor) -> bool:
        while self.above < (tried := last if self.at_most == math.inf else int(self.above + self.at_most) // 2):
            short, long = (
                tensors_in(_afresh(tables_of, like.new_tensor([0, 1, end]).repeat(*like.shape[:-1], 1)))
                for end in (1, tried)
            )
            if all(one[..., :2, :].equal(other[..., :2, :]) for one, other in zip(short, long, strict=True)):
                self.above = tried
            else:
                self.at_most = tried
        return last >= self.at_most


@dataclass
class _Table:
    module: nn.Module
    thresholds: dict[str, _Threshold] = field(default_factory=dict)
    """By the arguments that are no tensors, such as the kind of layer."""

    def run(self, spans: Spans, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(forward).bind(*args, **kwargs)
        positions = call.arguments.get(_POSITIONS)
        if positions is None or positions.ndim < 2 or positions.size(-1) != spans.last.size(1):  # a vision tower's
            return forward(*args, **kwargs)

        def tables_of(given: Tensor, is_exact: bool = False) -> Any:
            forget_longest_row(self.module)
            call.arguments[_POSITIONS] = given
            arguments = call.args, call.kwargs
            own_args, own_kwargs = map_tensors(_in_fp32, arguments) if is_exact else arguments
            return forward(*own_args, **own_kwargs)

        kind = repr([value for value in call.arguments.values() if not tensors_in(value)])
        threshold = self.thresholds.setdefault(kind, _Threshold())
        is_long = partial(threshold.is_reached, tables_of=partial(tables_of, is_exact=True), like=positions)
        if is_long(spans.largest):
            return _by_length(tables_of, positions, spans, is_long)
        return tables_of(positions) if threshold.at_most == math.inf else _afresh(tables_of, positions)


def _by_length(tables_of: Tables, positions: Tensor, spans: Spans, is_long: Callable[[int], bool]) -> Any:
    """One call for all short documents, and one for each length of the long ones."""
    send = get_platform(positions.device.type).send
    lasts, order = spans.last.flatten().sort(descending=True, stable=True)
    lasts, counts = lasts.unique_consecutive(return_counts=True)
    by_last = zip(lasts.tolist(), order.split(counts.tolist()), strict=True)
    long = {last: members for last, members in by_last if is_long(last)}
    is_short = (spans.last >= 0) & (spans.last < min(long, default=math.inf))
    if positions.ndim == 2:  # those with more axes come from the model, which has left out the padding
        positions = positions - send(spans.skipped)

    def tables_for(own: Tensor, last: int) -> Any:
        extended = functional.pad(own, (0, 1), value=last if spans.is_part else 0)
        return map_tensors(lambda table: table[..., :-1, :], _afresh(tables_of, extended))

    tables = map_tensors(Tensor.contiguous, tables_for(positions * send(is_short), 0))
    in_one_row = positions.expand(*positions.shape[:-2], *spans.last.shape).flatten(-2).unsqueeze(-2)
    for last, members in ((last, send(members)) for last, members in long.items()):
        own = tensors_in(tables_for(in_one_row[..., members], last))
        for table, part in zip(tensors_in(tables), own, strict=True):
            table.flatten(-3, -2)[..., members, :] = part.squeeze(-3)
    return tables


def _afresh(tables_of: Tables, positions: Tensor) -> Any:
    """A short row makes a table forget the longest that it has seen."""
    tables_of(positions.new_zeros(*positions.shape[:-1], 1))
    return tables_of(positions)


def _in_fp32(tensor: Tensor) -> Tensor:
    """The tables take the hidden states' type, and in bf16 the first step past the threshold would not show."""
    return tensor.detach().float() if tensor.is_floating_point() else tensor
