"""Distillation (Hinton et al., 2015) on given text, with the divergences of GKD (Agarwal et al., 2024)."""

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Outputs, Share, Totals
from hyper_parallel.objectives.built_in import BuiltIn


class Distill(BuiltIn):
    """The mean over the step's labelled tokens. As in TRL, there is no factor of the temperature squared."""

    name = "distill"
    needs = ("divergence", "logprobs")
    beta: float
    temperature: float
    cross_entropy_weight: float

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        divergence, nll = outputs.divergence.sum() / totals["tokens"], -outputs.logprobs.sum() / totals["tokens"]
        return divergence.lerp(nll, self.cross_entropy_weight), {"divergence": divergence, "nll_loss": nll}
