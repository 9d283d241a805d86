"""Where a traced pass begins and ends, and its backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import Tape, WorkKind
from hyper_parallel.errors import ModelError


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the model's own code, run in a way that it was not written for
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ModelError(
            f"{subject} cannot be estimated, because it does not run without weights and data "
            f"({reason}). Measure a few steps with two layers instead."
        ) from error


def run_backward(
    tape: Tape, weights: Sequence[Tensor], ends: Sequence[Tensor], given: Sequence[Tensor] | None = None
) -> None:
    """It closes the tape."""
    if not tape.is_in_backward:
        tape.begin_backward()
    if ends[0].requires_grad:
        torch.autograd.backward(ends, given or [torch.ones_like(each) for each in ends])
    for buffer in [tape.buffer_of(weight.grad) for weight in weights if weight.grad is not None]:
        buffer.term, buffer.is_fixed = Term.WHOLE_GRADIENTS, True
    tape.close()
    for weight in weights:
        weight.grad = None


def begin_pass(tape: Tape, needs_gradient: bool, like: Tensor) -> Tensor:
    """Not a leaf, which the graph would keep alive whether or not backward needs it."""
    return _Begin.apply(torch.empty((), requires_grad=needs_gradient, device="cpu"), tape, like.shape, like.dtype)


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, tape: Tape, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        ctx.tape, hidden = tape, torch.empty(shape, dtype=dtype, device="meta")
        tape.note("begin", WorkKind.BOUNDARY, [], [hidden]).writes[0][0].term = Term.HIDDEN
        return hidden

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.tape.note("end", WorkKind.BOUNDARY, [gradient], [])
        return None, None, None, None


class End(torch.autograd.Function):
    """A scalar, whose backward makes the gradient of `hidden` arrive."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, hidden: Tensor) -> Tensor:
        ctx.tape, ctx.form = tape, (hidden.shape, hidden.dtype)
        tape.note("end", WorkKind.BOUNDARY, [hidden], [])
        return torch.empty((), device="meta")

    @staticmethod
    def backward(ctx: Any, _one: Tensor) -> tuple[None, Tensor]:
        gradient = torch.empty(ctx.form[0], dtype=ctx.form[1], device="meta")
        ctx.tape.note("begin", WorkKind.BOUNDARY, [], [gradient])
        return None, gradient
