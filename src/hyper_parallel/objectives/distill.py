"""Distillation (Hinton et al., 2015) on given text, with the divergences of GKD (Agarwal et al., 2024)."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.batch import Batch
from hyper_parallel.errors import ObjectiveError
from hyper_parallel.models.heads.divergence import Divergence
from hyper_parallel.objectives.base import Objective, Outputs, Share, Totals
from hyper_parallel.objectives.built_in import BuiltIn


class Distill(BuiltIn):
    """The mean over the step's labelled tokens. As in TRL, there is no factor of the temperature squared."""

    name = "distill"
    needs: Sequence[str] = ("divergence", "logprobs")
    beta: float
    temperature: float
    cross_entropy_weight: float

    def __init__(self, **keys: Any) -> None:
        super().__init__(**keys)
        if _has_plain_loss(self) and not self.cross_entropy_weight:
            self.needs = ("divergence",)

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        divergence = outputs.divergence.sum() / totals["tokens"]
        if not self.cross_entropy_weight:
            return divergence, {"divergence": divergence}
        nll = -outputs.logprobs.sum() / totals["tokens"]
        return divergence.lerp(nll, self.cross_entropy_weight), {"divergence": divergence, "nll_loss": nll}


def divergence_of(objective: Objective) -> Divergence | None:
    """The one that `objective` needs, by its attributes `beta` and `temperature`."""
    if "divergence" not in objective.needs:
        return None
    beta, temperature = (getattr(objective, name, None) for name in ("beta", "temperature"))
    if beta is None or temperature is None or not (0 <= beta <= 1 and temperature > 0):
        raise ObjectiveError(
            f"{type(objective).__name__} needs divergence, and has beta={beta} and temperature={temperature}. Give it "
            "a beta from 0, the forward KL, to 1, the reverse KL, and a temperature above 0."
        )
    weight = vars(objective)["cross_entropy_weight"] if _has_plain_loss(objective) else None
    return Divergence(beta, temperature, weight)


def _has_plain_loss(objective: Objective) -> bool:
    return getattr(objective.loss, "__func__", None) is Distill.loss
