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

from hyper_parallel.core.nested import tensors_in
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.hollow import recorded
from hyper_parallel.models.structure import stock_model


@dataclass(frozen=True)
class Routers:
    outputs: tuple[tuple[str, int], ...]
    """Each router's name, and the place of its logits among the tensors that it returns."""
    top_k: int

    @contextmanager
    def recorded(self, model: nn.Module) -> Iterator[list[Tensor]]:
        """The logits of the routers that run in the block. A recomputation comes later, so it does not count."""
        logits: list[Tensor] = []

        def record(place: int, _module: nn.Module, _args: Any, output: Any) -> None:
            logits.append(tensors_in(output)[place])

        with ExitStack() as hooks:
            for name, place in self.outputs:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(record, place)))
            yield logits

    def tally(self, logits: Sequence[Tensor], row_members: Tensor, earlier: Tensor | None = None) -> Tensor | None:
        if not logits:
            return earlier
        with torch.autocast(row_members.device.type, enabled=False):
            by_token = torch.zeros((), device=row_members.device)
            for of_layer in logits:
                probabilities = of_layer.flatten(0, -2).softmax(-1)
                chosen = probabilities.detach().topk(self.top_k).indices
                choices = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, chosen, 1.0)
                by_token = by_token + torch.stack([choices, probabilities.float()])
            tally = row_members.float() @ by_token
        return tally if earlier is None else earlier + tally

    def loss(self, tally: Tensor, sum_over_parts: Callable[[Tensor], Tensor] = lambda whole: whole) -> Tensor:
        """Each row's loss times its tokens, summed. Ranks with parts of the rows each get their part of that."""
        choices, probabilities = sum_over_parts(tally[0].detach()), tally[1]
        routed = (choices.sum(1, keepdim=True) / self.top_k).clamp(min=1)  # tokens times layers
        return (choices / routed * probabilities).sum() * (tally.size(2) / len(self.outputs))


def find_routers(model: nn.Module, ids: Tensor) -> Routers | None:
    """`None` unless a tally gives the model's own balance loss on `ids`, and that can be switched off."""
    with recorded(model.named_modules()) as calls:
        output = run_model(model, input_ids=ids)
    logits = tensors_in(getattr(output, "router_logits", None))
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
    everything = torch.ones_like(ids, dtype=torch.bool)
    for top_k in range(1, logits[0].size(-1) + 1) if is_usual else ():
        routers = Routers(tuple(makers[id(each)] for each in logits), top_k)
        tally = routers.tally(logits, everything)
        assert tally is not None
        if torch.allclose(routers.loss(tally) / ids.numel(), output.aux_loss.float(), rtol=2e-5):
            return routers
    return None


def balance_loss_state(model: nn.Module, weight: float) -> str | None:
    """In words, for a model whose config has a switch for it."""
    if weight:
        return f"on, with weight {weight:g}"
    switch = getattr(stock_model(model).config.get_text_config(decoder=True), "output_router_logits", None)
    if switch is None:
        return None
    return "off, since it has no weight" if switch else "off; model.overrides.output_router_logits=true turns it on"
