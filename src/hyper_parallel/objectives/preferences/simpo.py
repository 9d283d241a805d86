"""Simple preference optimisation (Meng et al., 2024): the reward is the mean log-probability, with no reference."""

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.preferences.pairs import OnPairs, Sides, logistic, pair_metrics


class SimPO(OnPairs):
    """As in TRL, it adds the chosen answers' cross-entropy unless `cpo_alpha` is 0."""

    name = "simpo"
    beta: float
    label_smoothing: float
    simpo_gamma: float
    cpo_alpha: float

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        sums = Sides.summed(batch, outputs.logprobs)
        means = sums.over(Sides.summed(batch, batch.labelled))
        rewards, nll = means.times(self.beta), -sums.chosen.sum() / totals["tokens"]
        preference = logistic(rewards.margin - self.simpo_gamma, self.label_smoothing).sum() / totals["pairs"]
        return preference + self.cpo_alpha * nll, pair_metrics(rewards, means, totals) | {"nll_loss": nll}
