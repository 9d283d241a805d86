"""The routers' balance loss, from sums that can be added up over layers, pipeline stages and parts of a row.

transformers' formula (Fedus et al., 2021, pooled over all layers) is the number of experts times the sum, over the
experts, of the share of tokens that choose one times its mean probability. A *tally* holds the two sums behind
that: `[2, rows, experts]`, choices and probabilities.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.models.analysis.proxy import recorded
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.structure import stock_model


@dataclass(frozen=True)
class Routers:
    outputs: tuple[tuple[str, int], ...]
    """Each router's name, and the place of its logits among the tensors that it returns."""
    top_k: int

    def tally(self, logits: Sequence[Tensor], row_members: Tensor, earlier: Tensor | None = None) -> Tensor | None:
        if not logits:
            return earlier
        by_token = torch.zeros((), device=row_members.device)
        for of_layer in logits:
            probabilities = of_layer.flatten(0, -2).softmax(-1)
            chosen = probabilities.detach().topk(self.top_k).indices
            choices = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, chosen, 1.0)
            by_token = by_token + torch.stack([choices, probabilities.float()])
        # Not a matrix product, which a device may round.
        tally = torch.stack([(by_token * members[:, None]).sum(1) for members in row_members], 1)
        return tally if earlier is None else earlier + tally

    def loss(self, tally: Tensor, sum_over_parts: Callable[[Tensor], Tensor] = lambda whole: whole) -> Tensor:
        """Each row's loss times its tokens, summed. Ranks with parts of the rows each get their part of that."""
        choices, probabilities = sum_over_parts(tally[0].detach()), tally[1]
        routed = (choices.sum(1, keepdim=True) / self.top_k).clamp(min=1)  # tokens times layers
        return (choices / routed * probabilities).sum() * (tally.size(2) / len(self.outputs))


class RouterLog:
    """Its hooks stay for good, so that a compiled block is the same graph when it is recomputed."""

    def __init__(self, model: nn.Module, routers: Routers) -> None:
        self._logits: list[Tensor] | None = None
        for name, place in routers.outputs:
            model.get_submodule(name).register_forward_hook(partial(self._record, place))

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """The logits of the routers that run in the block. A recomputation comes later, so it does not count."""
        self._logits = []
        try:
            yield self._logits
        finally:
            self._logits = None

    @torch.compiler.disable
    def _record(self, place: int, _module: nn.Module, _args: Any, output: Any) -> None:
        if self._logits is not None:
            self._logits.append(tensors_in(output)[place])


def find_routers(model: nn.Module, ids: Tensor) -> Routers | None:
    """`None` unless a tally gives the model's own balance loss, and that can be switched off."""
    with recorded(model.named_modules()) as calls:
        logits = tensors_in(getattr(_uncast_output(model, input_ids=ids), "router_logits", None))
    makers: dict[int, tuple[str, int]] = {}
    for name, (call, *others) in calls.items():
        for place, tensor in enumerate(() if others else tensors_in(call.output)):
            makers.setdefault(id(tensor), (name, place))
    is_usual = (
        logits
        and all(id(each) in makers and each.shape == logits[0].shape for each in logits)
        and logits[0].shape[:-1].numel() == ids.numel()
        and getattr(run_model(model, input_ids=ids, output_router_logits=False), "aux_loss", None) is None
    )
    if not is_usual:
        return None

    # On logits that are flat or saturated, other formulas and other numbers of choices would give the same value.
    outputs, telling = tuple(makers[id(each)] for each in logits), [torch.randn_like(each) for each in logits]
    with ExitStack() as hooks:
        for (name, place), given in zip(outputs, telling, strict=True):
            hook = partial(_with_logits, place, given)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, prepend=True))
        expected = _uncast_output(model, input_ids=ids).aux_loss.float() * ids.numel()
    for routers in (Routers(outputs, top_k) for top_k in range(1, logits[0].size(-1) + 1)):
        tally = routers.tally(telling, torch.ones_like(ids, dtype=torch.bool))
        if tally is not None and torch.allclose(routers.loss(tally), expected, rtol=2e-5):
            return routers
    return None


def _uncast_output(model: nn.Module, **inputs: Tensor) -> Any:
    outputs = []
    with model.register_forward_hook(lambda _module, _args, output: outputs.append(output), prepend=True):
        run_model(model, **inputs)
    return outputs[0]


def _with_logits(place: int, logits: Tensor, _module: nn.Module, _args: Any, output: Any) -> Any:
    own = tensors_in(output)[place]
    return map_tensors(lambda tensor: logits if tensor is own else tensor, output)


def balance_loss_state(model: nn.Module, weight: float) -> str | None:
    """In words, for a model whose config has a switch for it."""
    if weight:
        return f"on, with weight {weight:g}"
    switch = getattr(stock_model(model).config.get_text_config(decoder=True), "output_router_logits", None)
    if switch is None:
        return None
    return "off, since it has no weight" if switch else "off; model.overrides.output_router_logits=true turns it on"
