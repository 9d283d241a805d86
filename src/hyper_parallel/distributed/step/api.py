"""`forward_backward` and `token_logprobs`."""

import logging
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.batch import IGNORE, Batch, Records
from hyper_parallel.core.communication.collectives import groups_of, reduce_over
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.distributed.step.frozen import ReferenceLogprobs, check_frozen, logprobs_at_head, without_dropout
from hyper_parallel.distributed.step.group import Score
from hyper_parallel.distributed.step.loss import REFERENCE_LOGPROBS, StepLoss, counts_of
from hyper_parallel.distributed.step.mismatched import mismatched_total
from hyper_parallel.distributed.step.schedule import MicroBatches
from hyper_parallel.errors import ObjectiveError
from hyper_parallel.objectives import CrossEntropy, Objective
from hyper_parallel.objectives.base import batch_for, check_declarations
from hyper_parallel.objectives.distill import divergence_of
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)

Inputs = Mapping[str, Any]

_UNSCORED = "micro-batches without reference_logprobs"


def forward_backward(
    model: nn.Module,
    micro_batches: Iterable[Inputs],
    metrics: MutableMapping[str, Any] | None = None,
    *,
    objective: Objective | None = None,
    totals: Mapping[str, float] | None = None,
    reference: nn.Module | None = None,
    teacher: nn.Module | None = None,
) -> Tensor:
    """Add one step's gradients to `model`, and return its loss. All ranks call it, and get the same loss.

    Under `torch.no_grad()` only the loss is computed. A step without a labelled token adds no gradient.

    Args:
        model: A model that `parallelize` has been applied to.
        micro_batches: This rank's share of the step; ranks may have different numbers of them, or none. Each
            holds the model's inputs, the objective's fields, and `labels` that line up with `input_ids`, or
            `shift_labels`. Anything else is an error. `position_ids` that restart mark packed documents.
            Ranks with the same `plan.data_rank` pass the same.
        metrics: Receives the objective's own, the step's `tokens` and `labelled_tokens`, `aux_loss` if the model has
            one, and under expert parallelism `expert_imbalance` and `ep_imbalance`.
        objective: By default the cross-entropy, as a mean over the labelled tokens of all ranks.
        totals: In place of the step's own, for a loss that is the sum of several calls'. See `totals_of`.
        reference: A parallel model with the same degrees, for an objective that needs `reference_logprobs`. A key of
            that name in a micro-batch takes its place. Without either, it is `model` with its adapters off.
        teacher: Likewise, for one that needs `divergence`.
    """
    if isinstance(metrics, Objective):
        raise ObjectiveError("The third argument of forward_backward receives the metrics. Write objective= before it.")
    objective = CrossEntropy() if objective is None else objective
    parallelism, step = parallelism_of(model), _Step(model, micro_batches, objective, reference, teacher)
    has_labels = step.batches.labelled_tokens > 0
    if not has_labels and torch.is_grad_enabled() and get_platform().get_rank() == 0:
        logger.warning("None of this step's %d tokens has a label, so it has no gradient.", step.batches.tokens)
    loss = StepLoss(objective, step.totals(totals), parallelism.meshes)
    with parallelism.activations.step(metrics):
        of_step = step.run(loss.add_share)
    total, own_metrics = loss.finish(expects_gradient=torch.is_grad_enabled() and has_labels)
    if metrics is not None:
        metrics.update(of_step | own_metrics)
    return total


def totals_of(
    model: nn.Module, micro_batches: Iterable[Inputs], objective: Objective, *, reference: nn.Module | None = None
) -> dict[str, float]:
    """The objective's counts, summed over the micro-batches of all ranks. Only `mismatched` runs any model."""
    return _Step(model, micro_batches, objective, reference, None).totals()


@torch.no_grad()
def token_logprobs(model: nn.Module, micro_batches: Iterable[Inputs], *, records: Records = "text") -> list[Tensor]:
    """For each micro-batch, `[rows, length]`: each labelled token's log-probability, and 0 elsewhere.

    All ranks call it, as they do `forward_backward`. Without `labels`, all tokens of a document but its first count.
    With `records="pairs"`, a pair's prompt is computed once.
    """
    found = logprobs_at_head(model, (Batch.parse(_with_labels(each)) for each in micro_batches), records)
    return [reduce_over(each, groups_of(parallelism_of(model).meshes.named["pp"])) for each in found]


class _Step:
    """All ranks make it together, and agree on the counts, or on an error. No model has run yet."""

    def __init__(
        self,
        model: nn.Module,
        micro_batches: Iterable[Inputs],
        objective: Objective,
        reference: nn.Module | None,
        teacher: nn.Module | None,
    ) -> None:
        check_declarations(objective)
        check_frozen(model, objective, "reference", reference, REFERENCE_LOGPROBS)
        check_frozen(model, objective, "teacher", teacher, "divergence")
        self._model, self._objective, self._reference, self._teacher = model, objective, reference, teacher
        known = self._known = ReferenceLogprobs(objective) if REFERENCE_LOGPROBS in objective.needs else None

        def count(batch: Batch) -> dict[str, float]:
            return counts_of(objective)(batch) | ({_UNSCORED: known.is_missing_for(batch)} if known else {})

        batches = map(known.parse if known else partial(batch_for, objective), micro_batches)
        needs = [each for each in objective.needs if each != REFERENCE_LOGPROBS]
        self.batches = MicroBatches(
            model, batches, needs, objective.is_separable, count, objective.records, teacher, divergence_of(objective)
        )
        self._is_any_unscored = bool(self.batches.totals.pop(_UNSCORED, 0))

    def totals(self, given: Mapping[str, float] | None = None) -> dict[str, float]:
        totals = dict(self.batches.totals if given is None else given)
        if self._objective.scores_mismatched and "mismatched" not in totals:
            totals["mismatched"] = mismatched_total(self._model, self._reference, self.batches.given)
        return totals

    def run(self, score: Score) -> dict[str, Any]:
        if self._known and self._is_any_unscored:
            self._known.compute_missing(self._model, self._reference)
        with nullcontext() if self._teacher is None else without_dropout(self._teacher):
            return self.batches.run(self._known.added_to(score) if self._known else score)


def _with_labels(inputs: Inputs) -> Inputs:
    is_usable = isinstance(inputs, Mapping) and "input_ids" in inputs
    if not is_usable or any(inputs.get(key) is not None for key in ("labels", "shift_labels")):
        return inputs
    if (mask := inputs.get("attention_mask")) is None:
        return {**inputs, "labels": inputs["input_ids"]}
    return {**inputs, "labels": inputs["input_ids"].masked_fill((mask == 0) | (mask.roll(1, -1) == 0), IGNORE)}
