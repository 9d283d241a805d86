"""Next-token prediction, as in pretraining and supervised fine-tuning (Radford et al., 2018)."""

from collections.abc import Mapping

from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.objectives.base import Objective, Outputs


class CrossEntropy(Objective):
    """The mean over the step's labelled tokens."""

    needs = ("cross_entropy",)
    is_separable = True

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return {"tokens": batch.labelled_tokens}

    def loss(self, outputs: Outputs, batch: Batch, totals: Mapping[str, float]) -> Tensor:
        return outputs.cross_entropy / totals["tokens"]
