"""Running one rank's list of actions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.batch import Batch
from hyper_parallel.core.products import WeightGradients
from hyper_parallel.distributed.pipeline.links import Links, StageMessage
from hyper_parallel.distributed.pipeline.reductions import Reductions
from hyper_parallel.distributed.pipeline.schedule import Action
from hyper_parallel.distributed.plan import Kind, Plan
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.loss import LanguageModelLoss, Losses


@dataclass(frozen=True)
class Work:
    """What a step asks for."""

    batches: Sequence[Batch]
    own_part: Callable[[Batch], AbstractContextManager[Batch]]
    """Gives this rank's tokens. It surrounds the forward, and the backward too, which may repeat that."""
    loss: LanguageModelLoss
    objective: Callable[[Losses], Tensor]


@dataclass
class _Pass:
    """One micro-batch in one stage, from its forward to its last gradient."""

    outputs: Sequence[Tensor | None] = ()
    input_gradients: list[Tensor | None] = field(default_factory=list)
    weight_products: Sequence[Callable[[], None]] = ()


class Executor:
    """With `products`, weight gradients are left to the `WEIGHTS` actions."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        work: Work,
        links: Links,
        reductions: Reductions,
        products: WeightGradients | None,
    ) -> None:
        assert plan.pipeline is not None
        self._model, self._blocks, self._cuts = model, plan.blocks, plan.pipeline.cuts
        self._work, self._links, self._reductions, self._products = work, links, reductions, products
        self._last_stage = len(self._cuts.stages) - 1
        self._passes: dict[tuple[int, int], _Pass] = {}

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            self.perform(action, self._links.receive(action))
        self._links.close()

    def perform(self, action: Action, message: StageMessage) -> None:
        if action.kind is Kind.FORWARD:
            self._forward(action, message)
        elif action.kind is Kind.BACKWARD:
            self._backward(action, message.tensors)
        else:
            for product in self._passes.pop(action[1:]).weight_products:
                product()
            self._reductions.reduce_if_due(action)

    def _forward(self, action: Action, message: StageMessage) -> None:
        """The routers' tally, if any, travels behind the blocks' result."""
        work, state = self._work, _Pass(input_gradients=[None] * len(message.tensors))
        *received, tally = _arrive(message, state.input_gradients) or [None]
        with work.own_part(work.batches[action.micro_batch]) as part:
            stage = self._cuts.only(action.stage, self._model, self._blocks, received)
            if action.stage == self._last_stage:
                with stage:
                    state.outputs = [work.objective(work.loss(part, tally))]
            else:
                with work.loss.tallied(part, tally) as total, stage:
                    carried = run_model(self._model, **work.loss.inputs_for(part)).carried
                state.outputs = [*carried, total()]
                self._links.send(action, state.outputs)
        if torch.is_grad_enabled():
            self._passes[action[1:]] = state

    def _backward(self, action: Action, gradients: Sequence[Tensor | None]) -> None:
        state = self._passes.pop(action[1:])
        roots = [
            (output, gradient)
            for output, gradient in zip(state.outputs, gradients or [None], strict=True)
            if output is not None and output.requires_grad and (gradient is not None or not gradients)
        ]
        postponed = self._products.postponed() if self._products else self._reductions.during(action)
        with self._work.own_part(self._work.batches[action.micro_batch]), postponed as weight_products:
            if roots:
                outputs, given = zip(*roots, strict=True)
                torch.autograd.backward(outputs, given)
        if action.stage:
            self._links.send(action, state.input_gradients)
        if weight_products is not None:
            self._passes[action[1:]] = _Pass(weight_products=weight_products)


def _arrive(message: StageMessage, gradients: list[Tensor | None]) -> list[Tensor | None]:
    """The message's tensors, whose backward fills `gradients`. As non-leaves, they may be changed in place."""
    anchor = torch.zeros((), requires_grad=True)
    return [
        _Arrival.apply(anchor, [tensor], gradients, index) if needs_gradient else tensor
        for index, (tensor, needs_gradient) in enumerate(zip(message.tensors, message.needs_gradient, strict=True))
    ]


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, box: list[Tensor], gradients: list[Tensor | None], index: int) -> Tensor:
        ctx.gradients, ctx.index = gradients, index
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.gradients[ctx.index] = gradient
        return None, None, None, None
