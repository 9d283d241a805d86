"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on single answers that were judged good or bad."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.errors import DataError
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.built_in import BuiltIn


class KTO(BuiltIn):
    """The mean over the step's answers. Its baseline is the whole step's too, however that is split."""

    name = "kto"
    needs = ("logprobs", "reference_logprobs")
    records = "judged"
    document_fields = ("label",)
    beta: float
    loss_type: tuple[str]
    desirable_weight: float
    undesirable_weight: float

    def __init__(self, **keys: object) -> None:
        super().__init__(**keys)
        self.scores_mismatched = self.loss_type == ("kto",)  # APO (D'Oosterlinck et al., 2024) has no baseline

    def counts(self, batch: Batch) -> Mapping[str, Tensor | float]:
        label = batch.fields["label"]
        if label.ndim > 1 or ((label != 0) & (label != 1)).any():
            raise DataError(f"Each document's label must be true or false, and a micro-batch has {label.tolist()}.")
        return {"answers": len(label), "chosen": (label == 1).sum(), "rejected": (label == 0).sum()}

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        is_good, logprobs = batch.fields["label"].bool(), batch.sum_by_document(outputs.logprobs)
        rewards = self.beta * batch.sum_by_document(outputs.logprobs - outputs.reference_logprobs)
        kl = max(totals["mismatched"] / totals["answers"], 0.0) if self.scores_mismatched else 0.0
        gains = rewards - self.beta * kl
        losses = torch.where(
            is_good, self.desirable_weight * (-gains).sigmoid(), self.undesirable_weight * gains.sigmoid()
        )
        metrics: dict[str, Tensor | float] = {"kl": kl * len(rewards) / totals["answers"]}
        for side, is_of_side in (("chosen", is_good), ("rejected", ~is_good)):
            for name, values in (("rewards", rewards), ("logps", logprobs)) if totals[side] else ():
                metrics[f"{name}/{side}"] = (values * is_of_side).sum() / totals[side]
        if totals["chosen"] and totals["rejected"]:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return losses.sum() / totals["answers"], metrics
