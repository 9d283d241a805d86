"""Running stages through the model's own forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.modules import standing_in
from hyper_parallel.core.nested import tensors_in, with_first_tensor
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.distributed.plan import Cuts

Carried = Sequence[Tensor | None]
"""What passes from one stage to the next: the result of a block, with the hidden states first."""

_HandOn = Callable[[Carried], None]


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
) -> Iterator[None]:
    """In the block, one forward of `model` runs the stages `numbers`. Run it with `until_the_end`.

    `send` and `receive` are given the number of the stage at the other end.
    """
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

    for number in (each for each in numbers if each > 0 and each - 1 not in numbers):
        if start := cuts.stages[number].start:
            calls[start - 1] = partial(_received, cuts, start - 1, partial(receive, number - 1))
        else:
            calls[0] = partial(_with_input, call_of(0), partial(receive, number - 1))
    for number in (each for each in numbers if each < len(cuts.stages) - 1 and each + 1 not in numbers):
        if end := cuts.stages[number].end:
            calls[end - 1] = partial(_handing_on_result, cuts, call_of(end - 1), partial(hand_on, number))
        else:
            calls[0] = partial(_handing_on_input, call_of(0), partial(hand_on, number))
    with standing_in(model, {blocks[index]: call for index, call in calls.items()}):
        yield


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


def _received(cuts: Cuts, index: int, receive: Callable[[], Carried], /, *_args: Any, **_kwargs: Any) -> Any:
    return _as_result(cuts, index, receive())


def _handing_on_result(cuts: Cuts, block: Callable[..., Any], hand_on: _HandOn, /, *args: Any, **kwargs: Any) -> Any:
    result = block(*args, **kwargs)
    items = [result] if isinstance(result, Tensor) else result[: None if cuts.carries_whole_result else 1]
    hand_on([item if isinstance(item, Tensor) else None for item in items])
    return result


def _with_input(block: Callable[..., Any], receive: Callable[[], Carried], /, *args: Any, **kwargs: Any) -> Any:
    hidden: Any = receive()[0]
    args, kwargs = with_first_tensor(lambda _: hidden, (args, kwargs))
    return block(*args, **kwargs)


def _handing_on_input(block: Callable[..., Any], hand_on: _HandOn, /, *args: Any, **kwargs: Any) -> Any:
    hand_on(tensors_in((args, kwargs))[:1])
    return block(*args, **kwargs)
