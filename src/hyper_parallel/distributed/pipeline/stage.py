"""Running one stage through the model's own forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.nested import tensors_in, with_first_tensor
from hyper_parallel.core.wrap import Order, instead, wrap

Carried = Sequence[Tensor | None]
"""What passes from one stage to the next: the result of a block, with the hidden states first."""


@dataclass(frozen=True)
class Stage:
    rank: int
    """Among the ranks of a pipeline."""
    start: int
    end: int
    """It has `blocks[start:end]`. The first and the last stage may have none."""


@dataclass(frozen=True)
class Cuts:
    """A model's blocks, cut into stages."""

    stages: tuple[Stage, ...]
    result_lengths: tuple[int | None, ...]
    """For each block, the length of the tuple that it returns, or `None` for a bare tensor."""
    carries_whole_result: bool
    """Whether later blocks need more of it than the hidden states."""

    @contextmanager
    def only(self, number: int, model: nn.Module, blocks: Sequence[str], received: Carried) -> Iterator[None]:
        """In the block, `model` runs stage `number`. Unless that is the last, its output has just `carried`."""
        stage, is_last = self.stages[number], number == len(self.stages) - 1
        calls: dict[int, Callable[..., Any]] = {index: partial(self._skip, index) for index in range(stage.start)}

        def call_of(index: int) -> Callable[..., Any]:
            return calls.get(index) or model.get_submodule(blocks[index])

        if stage.start:
            calls[stage.start - 1] = lambda *_args, **_kwargs: self._as_result(stage.start - 1, received)
        elif number:
            calls[0] = partial(_with_input, call_of(0), received[0])
        if not is_last:
            index = max(stage.end - 1, 0)
            calls[index] = partial(self._end_after, call_of(index)) if stage.end else _end_before
        with ExitStack() as undo:
            for index, call in calls.items():
                holder, _, slot = blocks[index].rpartition(".")
                siblings, block = model.get_submodule(holder), model.get_submodule(blocks[index])
                siblings.register_module(slot, _StandIn(block, call))
                undo.callback(siblings.register_module, slot, block)
            undo.enter_context(wrap(model, _until_the_end, Order.STEP))
            yield

    def _skip(self, index: int, *args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        return self._as_result(index, [blank(hidden.shape, hidden.dtype, hidden.device)])

    def _as_result(self, index: int, carried: Carried) -> Any:
        length = self.result_lengths[index]
        return carried[0] if length is None else (*carried, *[None] * (length - len(carried)))

    def _end_after(self, block: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        result = block(*args, **kwargs)
        items = [result] if isinstance(result, Tensor) else result[: None if self.carries_whole_result else 1]
        raise _StageEnd([item if isinstance(item, Tensor) else None for item in items])


def blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


class _StageEnd(BaseException):
    """Not an `Exception`, so that no model takes it for a failure."""


class _StandIn(nn.Module):
    """Takes a block's place in its list. The block's hooks do not run, unless `call` calls it."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.block = block
        wrap(self, instead(call), Order.STEP)

    def __getattr__(self, name: str) -> Any:
        block = super().__getattr__("block")
        return block if name == "block" else getattr(block, name)


def _with_input(block: Callable[..., Any], hidden: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_first_tensor(lambda _: hidden, (args, kwargs))
    return block(*args, **kwargs)


def _end_before(*args: Any, **kwargs: Any) -> None:
    raise _StageEnd(tensors_in((args, kwargs))[:1])


def _until_the_end(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except _StageEnd as end:
        return SimpleNamespace(carried=end.args[0])  # a plain object, which an `output_dtype` does not reach into
