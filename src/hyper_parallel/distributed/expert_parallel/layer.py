"""The forward of stacked experts, of which this rank may hold only some."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.collectives import all_to_all
from hyper_parallel.core.products import Groups, WeightGradients
from hyper_parallel.distributed.expert_parallel.exchange import Exchange
from hyper_parallel.models.transformers_private import experts_implementation, gate_of_experts, norm_after_experts


def has_plain_kernel(experts: Any) -> bool:
    """Whether the user has left it to us how these experts compute."""
    return experts_implementation(experts) in (None, "auto", "eager", "grouped_mm", "batched_mm")


class RoutedExperts:
    """No token is dropped. Every rank builds the same graph, however few tokens it gets."""

    def __init__(self, experts: Any, count: int, group: ProcessGroup | None, products: WeightGradients) -> None:
        self._experts, self.count, self._group, self._products = experts, count, group, products
        self.while_tokens_travel: Callable[[], None] = lambda: None
        self.loads: list[Tensor] | None = None
        """While it is a list, it receives each call's number of tokens for each expert."""

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices, top_k = top_k_index.flatten().long(), top_k_index.size(-1)
        loads = choices.new_zeros(self.count).scatter_add_(0, choices, torch.ones_like(choices))
        if self.loads is not None:  # a recomputation doubles all counts, which changes no ratio
            self.loads.append(loads)
        by_expert = _Permutation(choices.argsort(stable=True))
        rows = _Spread.apply(hidden_states, by_expert, top_k)
        if self._group is None:
            rows = self._own_experts(rows, choices[by_expert.order], Groups(loads))
        else:
            rows = self._on_their_ranks(rows, loads.view(self._group.size(), -1), self._group)
        by_token = by_expert.undo(rows).unflatten(0, (-1, top_k))
        return (by_token * top_k_weights.view(-1, top_k, 1)).sum(1).to(hidden_states.dtype)

    def _on_their_ranks(self, rows: Tensor, sent: Tensor, group: ProcessGroup) -> Tensor:
        """`sent` counts `rows` by rank, and by expert of that rank."""
        received = all_to_all(sent, group)
        counts = torch.stack([sent, received]).cpu()  # the one time that the host waits for the device
        to_ranks, from_ranks = counts.sum(2).tolist()
        outbound, inbound = Exchange(to_ranks, from_ranks, group), Exchange(from_ranks, to_ranks, group)
        arriving = outbound.start(rows)
        self.while_tokens_travel()
        numbers = torch.arange(sent.size(1), device=rows.device).repeat(group.size())
        experts, order = numbers.repeat_interleave(received.flatten(), output_size=len(arriving)).sort(stable=True)
        by_expert, groups = _Permutation(order), Groups(received.sum(0), counts[1].sum(0).tolist())
        results = self._own_experts(by_expert.do(outbound.finish(arriving)), experts, groups)
        return inbound.finish(inbound.start(by_expert.undo(results)))

    def _own_experts(self, rows: Tensor, expert_of_row: Tensor, groups: Groups) -> Tensor:
        experts = self._experts

        def project(inputs: Tensor, name: str) -> Tensor:
            output = self._products.grouped(inputs, getattr(experts, name), groups, experts.is_transposed)
            return output + getattr(experts, f"{name}_bias")[expert_of_row] if experts.has_bias else output

        inner = gate_of_experts(experts)(project(rows, "gate_up_proj" if experts.has_gate else "up_proj"))
        output, norm = project(inner, "down_proj"), norm_after_experts(experts)
        return output if norm is None else norm(output, expert_of_row)


class _Permutation:
    """Its backward is a gather too, where that of indexing would add up rows one by one."""

    def __init__(self, order: Tensor) -> None:
        self.order = order
        self.inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))

    def do(self, rows: Tensor) -> Tensor:
        return _Reorder.apply(rows, self.order, self.inverse)

    def undo(self, rows: Tensor) -> Tensor:
        return _Reorder.apply(rows, self.inverse, self.order)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


class _Spread(torch.autograd.Function):
    """A copy of each token for each of its choices. Unlike an atomic sum, its backward is deterministic."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, by_expert: _Permutation, top_k: int) -> Tensor:
        ctx.inverse, ctx.top_k = by_expert.inverse, top_k
        return tokens.index_select(0, by_expert.order // top_k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse).unflatten(0, (-1, ctx.top_k)).sum(1), None, None
