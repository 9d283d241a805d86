"""Identity preference optimisation (Azar et al., 2023)."""

from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.preferences.pairs import OnPairs, Sides, pair_metrics


class IPO(OnPairs):
    name = "ipo"
    needs = ("logprobs", "reference_logprobs")
    beta: float

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        rewards = Sides.summed(batch, outputs.logprobs - outputs.reference_logprobs).times(self.beta)
        losses = squared_miss(rewards, Sides.summed(batch, batch.labelled), self.beta)
        return losses.sum() / totals["pairs"], pair_metrics(rewards, Sides.summed(batch, outputs.logprobs), totals)


def squared_miss(rewards: Sides, lengths: Sides, beta: float) -> Tensor:
    """The paper's equation 17, on each answer's mean over its tokens, as TRL has it."""
    return ((rewards.over(lengths).margin - 0.5) / beta).square()
