"""For checks and estimates: an objective that asks of the step what another does, and works on any values."""

from collections.abc import Mapping

from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Objective, Outputs
from hyper_parallel.objectives.cross_entropy import CrossEntropy
from hyper_parallel.objectives.distill import Distill, divergence_of
from hyper_parallel.objectives.preferences.orpo import ORPO
from hyper_parallel.objectives.preferences.reward import Reward

# A random model predicts almost evenly. Without these, the other gradients would vanish beside that of `logprobs`.
_WEIGHTS = {"logprobs": 1, "entropy": 30, "logits": 30, "values": 1, "reference_logprobs": -10, "divergence": -10}


def stand_in_for(objective: Objective) -> Objective:
    if "cross_entropy" in objective.needs:
        return CrossEntropy()
    stand_in, divergence = StandIn(objective), divergence_of(objective)
    if divergence is None or divergence.cross_entropy_weight is None:
        return stand_in
    # The head has a way of its own for this formula. The cross-entropy's gradient must not drown the teacher's.
    share = 1 / (1 + abs(stand_in.weights["divergence"])) if divergence.cross_entropy_weight else 0.0
    return Distill(beta=divergence.beta, temperature=divergence.temperature, cross_entropy_weight=share)


class StandIn(Objective):
    """Smooth and without state, so that only rounding tells two runs of it apart.

    Each token's gradient grows with its own distance from the reference, so a wrong reference changes all of it.
    """

    token_fields = ("token_weights",)
    document_fields = ("document_weights",)

    def __init__(self, like: Objective) -> None:
        self.needs, self.is_separable, self.records = like.needs, like.is_separable, like.records
        self.scores_mismatched, self.weights = like.scores_mismatched, dict[str, float](_WEIGHTS)
        self.relabelling = like if type(like) in (ORPO, Reward) else None  # a user's may need real data
        if divergence := divergence_of(like):
            self.beta, self.temperature = divergence.beta, divergence.temperature
            self.weights["divergence"] *= self.temperature**2 / (self.beta * (1 - self.beta) or 1)

    def relabel(self, batch: Batch) -> Batch:
        return self.relabelling.relabel(batch) if self.relabelling else batch

    def loss(self, outputs: Outputs, batch: Batch, totals: Mapping[str, float]) -> Tensor:
        terms = {name: getattr(outputs, name) for name in self.needs}
        if "logits" in terms:
            terms["logits"] = terms["logits"].square().mean(2)
        if (reference := terms.pop("reference_logprobs", None)) is not None:
            terms["reference_logprobs"] = (terms.get("logprobs", next(iter(terms.values()))) - reference).square()
        by_token = sum(self.weights[name] * term for name, term in terms.items())
        by_document = batch.sum_by_document(batch.fields["token_weights"] * by_token)
        return (by_document * batch.fields["document_weights"]).sum() / totals["tokens"]
