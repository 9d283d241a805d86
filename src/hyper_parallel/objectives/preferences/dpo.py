"""Direct preference optimisation (Rafailov et al., 2023), and the losses that others have put on its rewards."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.preferences.ipo import squared_miss
from hyper_parallel.objectives.preferences.pairs import OnPairs, Sides, logistic, pair_metrics


class DPO(OnPairs):
    name = "dpo"
    needs = ("logprobs", "reference_logprobs")
    beta: float
    loss_type: tuple[str, ...]
    loss_weights: tuple[float, ...]
    label_smoothing: float
    discopop_tau: float

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        logprobs, lengths = Sides.summed(batch, outputs.logprobs), Sides.summed(batch, batch.labelled)
        rewards = Sides.summed(batch, outputs.logprobs - outputs.reference_logprobs).times(self.beta)

        def term(loss_type: str) -> Tensor:
            if loss_type == "sft":
                return -logprobs.chosen.sum() / totals["tokens"]
            return self._by_pair(loss_type, rewards, lengths).sum() / totals["pairs"]

        weights = self.loss_weights or [1.0] * len(self.loss_type)
        terms = [weight * term(each) for each, weight in zip(self.loss_type, weights, strict=True)]
        return torch.stack(terms).sum(), pair_metrics(rewards, logprobs, totals)

    def _by_pair(self, loss_type: str, rewards: Sides, lengths: Sides) -> Tensor:
        (chosen, rejected), margin, flipped = rewards, rewards.margin, self.label_smoothing
        match loss_type:
            case "sigmoid":
                return logistic(margin, flipped)
            case "sigmoid_norm":
                return logistic(rewards.over(lengths).margin)
            case "robust":  # Chowdhury et al., 2024: unbiased under flipped pairs
                return ((1 - flipped) * logistic(margin) - flipped * logistic(-margin)) / (1 - 2 * flipped)
            case "udpo":  # arXiv 2607.03248: bounded, and with a largest slope of 1
                odds = flipped / (1 - flipped)
                log_likelihood = logsigmoid(margin).logaddexp(logsigmoid(-margin) + _log(odds))
                return log_likelihood * (odds**0.5 + 1) / (odds**0.5 - 1)
            case "exo_pair":  # Ji et al., 2024: the reverse KL to the smoothed preference
                sides = (logsigmoid(margin), 1 - flipped), (logsigmoid(-margin), flipped)
                return torch.add(*(own.exp() * (own - math.log(wanted)) for own, wanted in sides))
            case "hinge":  # Zhao et al., 2023
                return (1 - margin).relu()
            case "ipo":
                return squared_miss(rewards, lengths, self.beta)
            case "discopop":  # Lu et al., 2024
                return logistic(margin).lerp((-margin).exp(), (margin / self.discopop_tau).sigmoid())
            case "nca_pair":  # Chen et al., 2024
                return logistic(chosen) + (logistic(-chosen) + logistic(-rejected)) / 2
            case "bco_pair":  # Jung et al., 2024
                return logistic(chosen) + logistic(-rejected)
            case "sppo_hard":  # Wu et al., 2024
                return ((chosen - 0.5).square() + (rejected + 0.5).square()) / self.beta**2
            case "apo_zero":  # D'Oosterlinck et al., 2024
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margin).sigmoid()
        raise NotImplementedError(loss_type)


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf
