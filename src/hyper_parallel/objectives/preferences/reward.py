"""A reward model (Stiennon et al., 2020): the value at an answer's last token, under the Bradley-Terry loss."""

import torch

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.preferences.pairs import OnPairs, Sides, logistic


class Reward(OnPairs):
    name = "reward"
    needs = ("values",)
    center_rewards_coefficient: float | None

    def relabel(self, batch: Batch) -> Batch:
        is_last = torch.zeros_like(batch.is_real)
        is_last.view(-1)[[int(places[-1]) for places in batch.places_by_document()]] = True
        return batch.with_labelled(is_last)

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        rewards = Sides.summed(batch, outputs.values)
        both = rewards.chosen + rewards.rejected
        losses = logistic(rewards.margin) + (self.center_rewards_coefficient or 0) * both.square()
        by_pair = {"accuracy": rewards.margin > 0, "margin": rewards.margin, "mean_reward": both / 2}
        return losses.sum() / totals["pairs"], {name: each.sum() / totals["pairs"] for name, each in by_pair.items()}
