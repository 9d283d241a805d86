"""What the objectives on pairs share."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from torch import Tensor
from torch.nn.functional import logsigmoid

from hyper_parallel.batch import Batch
from hyper_parallel.errors import DataError
from hyper_parallel.objectives.base import Totals
from hyper_parallel.objectives.built_in import BuiltIn


class Sides(NamedTuple):
    """A number for each answer of each pair: both are `[pairs]`."""

    chosen: Tensor
    rejected: Tensor

    @classmethod
    def summed(cls, batch: Batch, by_token: Tensor) -> Self:
        return cls(*batch.sum_by_document(by_token).view(-1, 2).unbind(1))

    def times(self, factor: float) -> Self:
        return type(self)(self.chosen * factor, self.rejected * factor)

    def over(self, other: "Sides") -> Self:
        return type(self)(self.chosen / other.chosen, self.rejected / other.rejected)

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected


class OnPairs(BuiltIn):
    """The mean over the step's pairs. A cross-entropy term is the mean over the `tokens` of its chosen answers."""

    records = "pairs"

    def counts(self, batch: Batch) -> Mapping[str, Tensor | float]:
        lengths = Sides.summed(batch, batch.labelled)
        if not (lengths.chosen.all() and lengths.rejected.all()):
            raise DataError("One side of a pair has no label, so there is nothing to compare. Leave that pair out.")
        return {"pairs": len(lengths.chosen), "tokens": lengths.chosen.sum()}


def logistic(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The Bradley-Terry loss, if each pair is the wrong way round with that chance (Mitchell, 2023)."""
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def pair_metrics(rewards: Sides, logprobs: Sides, totals: Totals, **others: Tensor) -> dict[str, Tensor]:
    by_pair = {
        "rewards/chosen": rewards.chosen,
        "rewards/rejected": rewards.rejected,
        "rewards/margins": rewards.margin,
        "rewards/accuracies": rewards.margin > 0,
        "logps/chosen": logprobs.chosen,
        "logps/rejected": logprobs.rejected,
    }
    return {name: each.sum() / totals["pairs"] for name, each in (by_pair | others).items()}
