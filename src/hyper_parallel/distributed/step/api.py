"""`forward_backward` and `token_logprobs`."""

import logging
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.batch import IGNORE, Batch
from hyper_parallel.core.communication.collectives import groups_of, reduce_over
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.distributed.step.loss import StepLoss, counts_of
from hyper_parallel.distributed.step.schedule import MicroBatches
from hyper_parallel.errors import ObjectiveError
from hyper_parallel.objectives import CrossEntropy, Objective
from hyper_parallel.objectives.base import batch_for, check_declarations
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)

Inputs = Mapping[str, Any]


def forward_backward(
    model: nn.Module,
    micro_batches: Iterable[Inputs],
    metrics: MutableMapping[str, Any] | None = None,
    *,
    objective: Objective | None = None,
    totals: Mapping[str, float] | None = None,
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
    """
    if isinstance(metrics, Objective):
        raise ObjectiveError("The third argument of forward_backward receives the metrics. Write objective= before it.")
    objective = CrossEntropy() if objective is None else objective
    parallelism, step = parallelism_of(model), _counted(model, micro_batches, objective)
    if not step.labelled_tokens and torch.is_grad_enabled() and get_platform().get_rank() == 0:
        logger.warning("None of this step's %d tokens has a label, so it has no gradient.", step.tokens)
    loss = StepLoss(objective, step.totals if totals is None else totals, parallelism.meshes)
    with parallelism.activations.step(metrics):
        of_step = step.run(loss.add_share)
    total, own_metrics = loss.finish(expects_gradient=torch.is_grad_enabled() and step.labelled_tokens > 0)
    if metrics is not None:
        metrics.update(of_step | own_metrics)
    return total


def totals_of(model: nn.Module, micro_batches: Iterable[Inputs], objective: Objective) -> dict[str, float]:
    """The objective's counts, summed over the micro-batches of all ranks."""
    return _counted(model, micro_batches, objective).totals


@torch.no_grad()
def token_logprobs(model: nn.Module, micro_batches: Iterable[Inputs]) -> list[Tensor]:
    """For each micro-batch, `[rows, length]`: each labelled token's log-probability, and 0 elsewhere.

    All ranks call it, as they do `forward_backward`. Without `labels`, all tokens of a document but its first count.
    """
    step = MicroBatches(model, (Batch.parse(_with_labels(each)) for each in micro_batches), ("logprobs",))
    found = {batch: torch.zeros(batch.input_ids.shape, device=get_platform().device) for batch in step.given}

    def keep(batch: Batch, outputs: Mapping[str, Tensor]) -> None:
        found[batch] = outputs["logprobs"]

    step.run(keep)
    return [reduce_over(each, groups_of(parallelism_of(model).meshes.named["pp"])) for each in found.values()]


def _counted(model: nn.Module, micro_batches: Iterable[Inputs], objective: Objective) -> MicroBatches:
    check_declarations(objective)
    batches = (batch_for(objective, each) for each in micro_batches)
    return MicroBatches(
        model, batches, objective.needs, objective.is_separable, counts_of(objective), objective.records
    )


def _with_labels(inputs: Inputs) -> Inputs:
    is_usable = isinstance(inputs, Mapping) and "input_ids" in inputs
    if not is_usable or any(inputs.get(key) is not None for key in ("labels", "shift_labels")):
        return inputs
    if (mask := inputs.get("attention_mask")) is None:
        return {**inputs, "labels": inputs["input_ids"]}
    return {**inputs, "labels": inputs["input_ids"].masked_fill((mask == 0) | (mask.roll(1, -1) == 0), IGNORE)}
