"""The routers' balance loss, from sums that can be added up over layers, pipeline stages and parts of a row.

transformers' formula (Fedus et al., 2021, pooled over all layers) is the number of experts times the sum, over the
experts, of the share of tokens that choose one times its mean probability. The *router sums* behind that are
`[2, rows, experts]`: choices and probabilities.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.nested import tensors_in
from hyper_parallel.models.context import ForwardContext
from hyper_parallel.models.structure import stock_model


@dataclass(frozen=True)
class Routers:
    outputs: tuple[tuple[str, int], ...]
    """Each router's name, and the place of its logits among the tensors that it returns."""
    top_k: int

    def watch(self, model: nn.Module) -> None:
        """The hooks stay for good, so that a compiled block is the same graph when it is recomputed."""
        for name, place in self.outputs:
            model.get_submodule(name).register_forward_hook(partial(_record, place))

    def sums(self, logits: Sequence[Tensor], row_members: Tensor, earlier: Tensor | None = None) -> Tensor | None:
        if not logits:
            return earlier
        by_token = torch.zeros((), device=row_members.device)
        for of_layer in logits:
            probabilities = of_layer.flatten(0, -2).softmax(-1)
            chosen = probabilities.detach().topk(self.top_k).indices
            choices = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, chosen, 1.0)
            by_token = by_token + torch.stack([choices, probabilities.float()])
        # Not a matrix product, which a device may round.
        sums = torch.stack([(by_token * members[:, None]).sum(1) for members in row_members], 1)
        return sums if earlier is None else earlier + sums

    def loss(self, sums: Tensor, sum_over_parts: Callable[[Tensor], Tensor] = lambda whole: whole) -> Tensor:
        """Each row's loss times its tokens, summed. Ranks with parts of the rows each get their part of that."""
        choices, probabilities = sum_over_parts(sums[0].detach()), sums[1]
        routed = (choices.sum(1, keepdim=True) / self.top_k).clamp(min=1)  # tokens times layers
        return (choices / routed * probabilities).sum() * (sums.size(2) / len(self.outputs))


@torch.compiler.disable
def _record(place: int, router: nn.Module, _args: Any, output: Any) -> None:
    if (logits := ForwardContext.of(router).router_logits) is not None:
        logits.append(tensors_in(output)[place])


def balance_loss_state(model: nn.Module, weight: float) -> str | None:
    """In words, for a model whose config has a switch for it."""
    if weight:
        return f"on, with weight {weight:g}"
    switch = getattr(stock_model(model).config.get_text_config(decoder=True), "output_router_logits", None)
    if switch is None:
        return None
    return "off, since it has no weight" if switch else "off; model.overrides.output_router_logits=true turns it on"
