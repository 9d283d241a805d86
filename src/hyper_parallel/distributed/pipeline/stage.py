"""Running stages through the model's own forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.modules import standing_in
from hyper_parallel.core.nested import tensors_in, with_first_tensor
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.distributed.pipeline.side_inputs import SideInputs
from hyper_parallel.distributed.plan import Cuts, Stage

Carried = Sequence[Tensor | None]
"""What passes from one stage to the next: the result of a block, with the hidden states first, and `SideInputs`."""


@contextmanager
def only_stage(cuts: Cuts, number: int, model: nn.Module, blocks: Sequence[str], received: Carried) -> Iterator[None]:
    """In the block, `model` runs stage `number`. Unless that is the last, its output has just `carried`."""
    with (
        through_stages(cuts, [number], model, blocks, send=lambda *_: None, receive=lambda _: received),
        wrap(model, until_the_end, Order.STEP),
    ):
        yield


@contextmanager
def through_stages(
    cuts: Cuts,
    numbers: Sequence[int],
    model: nn.Module,
    blocks: Sequence[str],
    send: Callable[[int, Carried], None],
    receive: Callable[[int], Carried],
    side: SideInputs | None = None,
) -> Iterator[None]:
    """In the block, one forward of `model` runs the stages `numbers`. Run it with `until_the_end`.

    `send` and `receive` are given the number of the stage at the other end. With the first stage and others, `side`
    must come from `side_inputs_of`, since that stage sends before the model has come to the later blocks.
    """
    side = side or SideInputs(cuts)
    own = {index for number in numbers for index in range(cuts.stages[number].start, cuts.stages[number].end)}
    calls: dict[int, Callable[..., Any]] = {
        index: partial(_skip, cuts, index) for index in range(cuts.stages[numbers[-1]].end) if index not in own
    }

    def call_of(index: int) -> Callable[..., Any]:
        return calls.get(index) or model.get_submodule(blocks[index])

    def hand_on(number: int, carried: Carried) -> None:
        send(number + 1, carried)
        if number == numbers[-1]:
            raise _StageEnd(carried)

    for index in own.intersection(index for each in cuts.token_inputs for index in each.readers):
        calls[index] = partial(side.call, index, call_of(index))
    for number in (each for each in numbers if each > 0 and each - 1 not in numbers):
        if start := cuts.stages[number].start:
            calls[start - 1] = partial(_received, cuts, side, start, partial(receive, number - 1))
        else:
            calls[0] = partial(_with_input, side, call_of(0), partial(receive, number - 1))
    for number in (each for each in numbers if each < len(cuts.stages) - 1 and each + 1 not in numbers):
        end = cuts.stages[number].end
        departure = _Departure(cuts, side, end, partial(hand_on, number))
        if not number and side.awaits(end):
            calls |= {index: partial(departure.later_block, index) for index in range(end, len(blocks))}
        if end:
            calls[end - 1] = partial(departure.with_result, call_of(end - 1))
        else:
            calls[0] = partial(departure.with_input, call_of(0))
    with standing_in(model, {blocks[index]: call for index, call in calls.items()}):
        yield


def side_inputs_of(cuts: Cuts, model: nn.Module, blocks: Sequence[str], forward: Callable[[], Any]) -> SideInputs:
    """On the first stage's rank, from a `forward` that skips all blocks."""
    side, without_blocks = SideInputs(cuts), replace(cuts, stages=(Stage(0, 0, 0), Stage(0, 0, len(blocks))))
    if side.awaits(0):
        with through_stages(without_blocks, [0], model, blocks, lambda *_: None, lambda _: (), side):
            until_the_end(forward)
    return side


def until_the_end(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except _StageEnd as end:
        return SimpleNamespace(carried=end.args[0])  # a plain object, which an `output_dtype` does not reach into


def blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


class _StageEnd(BaseException):
    """Not an `Exception`, so that no model takes it for a failure."""


def _skip(cuts: Cuts, index: int, *args: Any, **kwargs: Any) -> Any:
    hidden = tensors_in((args, kwargs))[0]
    return _as_result(cuts, index, [blank(hidden.shape, hidden.dtype, hidden.device)])


def _as_result(cuts: Cuts, index: int, carried: Carried) -> Any:
    length = cuts.result_lengths[index]
    return carried[0] if length is None else (*carried, *[None] * (length - len(carried)))


def _received(
    cuts: Cuts, side: SideInputs, cut: int, receive: Callable[[], Carried], /, *args: Any, **kwargs: Any
) -> Any:
    return _as_result(cuts, cut - 1, side.arrive(cut, receive(), args, kwargs))


def _with_input(
    side: SideInputs, block: Callable[..., Any], receive: Callable[[], Carried], /, *args: Any, **kwargs: Any
) -> Any:
    (hidden,) = side.arrive(0, receive(), args, kwargs)
    args, kwargs = with_first_tensor(lambda _: hidden, (args, kwargs))
    return block(*args, **kwargs)


class _Departure:
    """The end of a stage. The first goes on past later blocks, until it has seen what the model gives them."""

    def __init__(self, cuts: Cuts, side: SideInputs, cut: int, hand_on: Callable[[Carried], None]) -> None:
        self._cuts, self._side, self._cut, self._hand_on = cuts, side, cut, hand_on
        self._carried: Carried = ()

    def with_result(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = block(*args, **kwargs)
        items = [result] if isinstance(result, Tensor) else result[: None if self._cuts.carries_whole_result else 1]
        self._carried = [item if isinstance(item, Tensor) else None for item in items]
        return result if self._leave(args, kwargs) else _skip(self._cuts, self._cut - 1, result)

    def with_input(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._carried = tensors_in((args, kwargs))[:1]
        self._leave(args, kwargs)
        return block(*args, **kwargs)

    def later_block(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        self._side.note(index, args, kwargs)
        self._leave(args, kwargs)
        return _skip(self._cuts, index, *args, **kwargs)

    def _leave(self, args: Any, kwargs: Any) -> bool:
        if self._side.awaits(self._cut):
            return False
        carried, self._carried = [*self._carried, *self._side.leaving(self._cut, args, kwargs)], ()
        self._hand_on(carried)
        return True
