"""For checks and estimates: an objective that asks of the step what another does, and works on any values."""

from collections.abc import Mapping

from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Objective, Outputs
from hyper_parallel.objectives.cross_entropy import CrossEntropy

# A random model predicts almost evenly. Without these, the other gradients would vanish beside that of `logprobs`.
_WEIGHTS = {"logprobs": 1, "entropy": 30, "logits": 30}


def stand_in_for(objective: Objective) -> Objective:
    return CrossEntropy() if "cross_entropy" in objective.needs else StandIn(objective)


class StandIn(Objective):
    """Smooth and without state, so that only rounding tells two runs of it apart."""

    token_fields = ("token_weights",)
    document_fields = ("document_weights",)

    def __init__(self, like: Objective) -> None:
        self.needs, self.is_separable = like.needs, like.is_separable

    def loss(self, outputs: Outputs, batch: Batch, totals: Mapping[str, float]) -> Tensor:
        terms = (outputs.logits.square().mean(2) if name == "logits" else getattr(outputs, name) for name in self.needs)
        by_token = sum(_WEIGHTS[name] * term for name, term in zip(self.needs, terms, strict=True))
        by_document = batch.sum_by_document(batch.fields["token_weights"] * by_token)
        return (by_document * batch.fields["document_weights"]).sum() / totals["tokens"]
