"""Objectives as users write them, for configs to name."""

import torch
from torch.nn import functional

from hyper_parallel import Objective


def named(objective):
    return f"objective.name={objective.__module__}:{objective.__name__}"


class Exploring(Objective):
    needs = ("logprobs", "entropy")
    is_separable = True

    def loss(self, outputs, batch, totals):
        entropy = outputs.entropy.sum() / totals["tokens"]
        return -outputs.logprobs.sum() / totals["tokens"] - entropy, {"entropy": entropy}


class Centred(Objective):
    """It relates the documents of a micro-batch."""

    needs = ("logprobs", "entropy")
    token_fields = ("weights",)
    document_fields = ("reward",)

    def counts(self, batch):
        return {"tokens": batch.labelled.sum(), "micro_batches": 1}

    def loss(self, outputs, batch, totals):
        advantages = batch.fields["reward"] - batch.fields["reward"].float().mean()
        scores = batch.sum_by_document(outputs.logprobs * batch.fields["weights"])
        loss = (-(advantages * scores).sum() - 0.1 * outputs.entropy.sum()) / totals["tokens"]
        return loss, {"best": scores.max() / totals["micro_batches"], "advantage": advantages.sum()}


class Mislabelled(Centred):
    is_separable = True


class ZLoss(Objective):
    needs = ("logits", "logprobs")

    def loss(self, outputs, batch, totals):
        return (0.1 * outputs.logits.logsumexp(-1).square() * batch.labelled - outputs.logprobs).sum() / totals[
            "tokens"
        ]


class Selecting(Objective):
    needs = ("logits",)

    def loss(self, outputs, batch, totals):
        logits, labels = outputs.logits[batch.labelled], batch.labels[batch.labelled]
        return functional.cross_entropy(logits, labels, reduction="sum") / totals["tokens"]


class ByTask(Objective):
    """Its field is an index, and the first task has no weight."""

    document_fields = ("reward",)

    def loss(self, outputs, batch, totals):
        weights = torch.arange(3.0, device=outputs.logprobs.device)[batch.fields["reward"]]
        return -(weights * batch.sum_by_document(outputs.logprobs)).sum() / totals["tokens"]


class Unreduced(Objective):
    def loss(self, outputs, batch, totals):
        return -outputs.logprobs
