"""One step's loss and gradients."""

import logging
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hyper_parallel.batch import Batch
from hyper_parallel.core.collectives import groups_of, reduce_over
from hyper_parallel.core.fully_shard.module import HSDPModule, scheduler_of
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.distributed.context_parallel.apply import own_tokens
from hyper_parallel.distributed.pipeline.executor import Work
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.loss import Losses
from hyper_parallel.models.mixers.position_tables import Spans, tables_by_document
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
            An input that the model does not read is an error. `position_ids` that restart mark packed documents.
            Ranks with the same `plan.data_rank` pass the same.
        metrics: Receives the step's `tokens` and `labelled_tokens`, `aux_loss` if the model has one, and under
            expert parallelism `expert_imbalance` and `ep_imbalance`.
    """
    _ = parallelism_of(model).loss.behaviour  # probed here: a rank with no rows must take part too
    with parallelism_of(model).activations.step(metrics):
        return _step(model, micro_batches, metrics)


def _step(
    model: nn.Module, micro_batches: Iterable[Mapping[str, Any]], metrics: MutableMapping[str, Any] | None
) -> Tensor:
    parallelism, platform = parallelism_of(model), get_platform()
    loss, meshes = parallelism.loss, parallelism.meshes
    if parallelism.plan.strategy.cp > 1 and loss.behaviour.has_balance_loss and loss.behaviour.routers is None:
        raise ConfigError("The routers' balance loss of this model needs whole rows. Use parallel.cp=1.")
    batches = [Batch.parse(batch) for batch in micro_batches]
    for batch in batches:
        loss.check_extras(batch)
    if parallelism.plan.strategy.cp == 1:  # context parallelism keeps documents apart itself
        batches = [piece for batch in batches for piece in loss.split(batch)]

    tokens, labelled_tokens, rounds = _count(batches, groups_of(meshes.named["dp_replicate", "dp_shard"]))
    if not labelled_tokens:
        rounds = 0
        if torch.is_grad_enabled() and platform.get_rank() == 0:
            logger.warning("None of this step's %d tokens has a label, so it has no gradient.", tokens)

    totals = torch.zeros(2, device=platform.device)

    def objective(losses: Losses) -> Tensor:
        value = losses.cross_entropy / labelled_tokens
        totals[0] += value.detach()
        if losses.balance is not None:
            totals[1] += losses.balance.detach() / tokens
            value = value + losses.balance * (loss.behaviour.balance_weight / tokens)
        return value

    batches = batches[:rounds] + [Batch.filler()] * (rounds - len(batches))
    work = Work(batches, partial(_own_part, model), loss, objective)
    with scheduler_of(cast(HSDPModule, model)).multiplying_gradients(meshes.sharding.size()):  # the ranks' parts add up
        if parallelism.pipeline is None:
            _one_after_another(model, work)
        else:
            parallelism.pipeline.run(work)

    if rounds:
        parallelism.kernels.settle()
    mean_loss, balance_loss = reduce_over(totals, groups_of(meshes.sharding) + groups_of(meshes.named["pp"]))
    imbalances = parallelism.expert_loads.take_metrics()
    if metrics is not None:
        metrics.update(tokens=tokens, labelled_tokens=labelled_tokens, **imbalances)
        if loss.behaviour.has_balance_loss:
            metrics["aux_loss"] = balance_loss
    return mean_loss


def _count(batches: Sequence[Batch], groups: Sequence[ProcessGroup]) -> tuple[int, int, int]:
    """The tokens and labelled tokens of all ranks, and the most micro-batches that one has. No device is waited for."""
    counts = [sum(batch.tokens for batch in batches), sum(batch.labelled_tokens for batch in batches), len(batches)]
    for group in groups:
        by_rank = torch.zeros(group.size(), 3, dtype=torch.int64, device="cpu")
        by_rank[group.rank()] = torch.tensor(counts, device="cpu")
        reduce_over(by_rank, [group])
        counts = [*by_rank[:, :2].sum(0).tolist(), int(by_rank[:, 2].max())]
    return counts[0], counts[1], counts[2]


def _one_after_another(model: nn.Module, work: Work) -> None:
    for index, batch in enumerate(work.batches):
        with _declared(model, is_last=index == len(work.batches) - 1), work.own_part(batch) as part:
            objective = work.objective(work.loss(part))
            if torch.is_grad_enabled():
                objective.backward()


@contextmanager
def _declared(model: nn.Module, is_last: bool) -> Iterator[None]:
    sharded = cast(HSDPModule, model)
    try:
        sharded.set_is_last_backward(is_last)
        sharded.set_requires_all_reduce(is_last)
        yield
    finally:
        sharded.set_is_last_backward(True)
        sharded.set_requires_all_reduce(True)


@contextmanager
def _own_part(model: nn.Module, batch: Batch) -> Iterator[Batch]:
    parallelism = parallelism_of(model)
    strategy, part = parallelism.plan.strategy, batch
    with ExitStack() as contexts:
        if strategy.ep > 1 and batch.row_members.any():
            contexts.enter_context(parallelism.expert_loads.counting())
        if strategy.cp > 1:
            group = parallelism.meshes.named["cp"].get_group()
            part = contexts.enter_context(own_tokens(model, batch, group, strategy.cp_mode, each_alone=True))
        else:
            contexts.enter_context(tables_by_document(model, Spans.of(batch)))
            part = contexts.enter_context(parallelism.loss.attending(batch))
        yield part
