"""One step's loss and gradients."""

import logging
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from hyper_parallel.core.collectives import groups_of, reduce_over
from hyper_parallel.core.fully_shard.api import HSDPModule
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.distributed.data_parallel import data_mesh
from hyper_parallel.models.batch import MicroBatch
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)


def forward_backward(
    model: nn.Module, micro_batches: Iterable[Mapping[str, Any]], metrics: MutableMapping[str, Any] | None = None
) -> Tensor:
    """Add one step's gradients to `model`, and return its loss: the mean over the labelled tokens of all ranks.

    Under `torch.no_grad()` only the loss is computed. A step without a labelled token adds no gradient.

    Args:
        model: A model that `parallelize` has been applied to.
        micro_batches: This rank's share of the step; ranks may have different numbers of them, or none. Each
            holds the model's inputs, and `labels` that line up with `input_ids`, or `shift_labels`.
            `position_ids` that restart mark packed documents.
        metrics: Receives the step's `tokens` and `labelled_tokens`, and `aux_loss` if the model has one.
    """
    parallelism, platform = parallelism_of(model), get_platform()
    loss, groups = parallelism.loss, groups_of(data_mesh(parallelism.mesh))
    traits = loss.traits  # a rank with no rows must take part in the probe too
    batches = [piece for batch in micro_batches for piece in loss.split(MicroBatch.parse(batch))]

    counts = [sum(batch.tokens for batch in batches), sum(batch.labelled_tokens for batch in batches)]
    tokens, labelled_tokens = reduce_over(torch.tensor(counts, device="cpu"), groups).tolist()
    rounds = int(reduce_over(torch.tensor(len(batches), device="cpu"), groups, ReduceOp.MAX))
    if not labelled_tokens:
        rounds = 0
        if torch.is_grad_enabled() and platform.get_rank() == 0:
            logger.warning("None of this step's %d tokens has a label, so it has no gradient.", tokens)

    totals = torch.zeros(2, device=platform.device)
    try:
        for index in range(rounds):
            _declare_last(model, index == rounds - 1)
            is_real = index < len(batches)
            cross_entropy, balance = loss(batches[index] if is_real else MicroBatch.filler())
            objective = cross_entropy / labelled_tokens
            totals[0] += objective.detach()
            if balance is not None:
                balance = balance * (batches[index].tokens / tokens if is_real else 0.0)
                totals[1] += balance.detach()
                objective = objective + traits.balance_weight * balance
            if torch.is_grad_enabled():
                (objective * parallelism.plan.data_ranks).backward()  # the engine averages, and these add up
    finally:
        _declare_last(model, True)

    mean_loss, balance_loss = reduce_over(totals, groups)
    if metrics is not None:
        metrics.update(tokens=tokens, labelled_tokens=labelled_tokens)
        if traits.has_balance_loss:
            metrics["aux_loss"] = balance_loss
    return mean_loss


def _declare_last(model: nn.Module, is_last: bool) -> None:
    sharded = cast(HSDPModule, model)
    sharded.set_is_last_backward(is_last)
    sharded.set_requires_all_reduce(is_last)
