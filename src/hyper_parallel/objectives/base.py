"""An objective is a formula on whole documents. It knows nothing of ranks, layouts, chunks or schedules."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NoReturn

from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.errors import ObjectiveError, one_of

OUTPUTS = ("logprobs", "entropy", "logits", "cross_entropy")

_NOT_BUILT = {
    "values": "no value head can be added to a model",
    "reference_logprobs": "the step runs no frozen model. Compute them with token_logprobs, and pass a token field",
}


class Outputs:
    """Those that the objective `needs`, in fp32. They line up with `input_ids`, and are 0 where there is no label."""

    logprobs: Tensor
    """`[rows, length]`: of each token, given those before it."""
    entropy: Tensor
    """`[rows, length]`: of the distribution that predicts each token."""
    logits: Tensor
    """`[rows, length, vocabulary]`: those that predict each token."""
    cross_entropy: Tensor
    """`-logprobs.sum()`, for a third less work in the head. It cannot be had beside the others."""

    def __init__(self, **outputs: Tensor) -> None:
        vars(self).update(outputs)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The outputs have {', '.join(vars(self))}, and no {name}. See Objective.needs.")


class Objective(ABC):
    """Subclass it, and pass an instance to `forward_backward` or `Run`. See docs/objectives.md."""

    needs: Sequence[str] = ("logprobs",)
    """Which of the `Outputs` it reads."""
    token_fields: Sequence[str] = ()
    """Kept from records and micro-batches, as `batch.fields[name]` of shape `[rows, length]`."""
    document_fields: Sequence[str] = ()
    """Likewise, of shape `[documents]`."""
    is_separable: bool = False
    """Whether the loss is a sum of one term for each document. If so, `loss` may get any documents of a micro-batch."""

    def counts(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """On the host, before any forward. Their sums over the whole step and all ranks are the `totals` of `loss`."""
        return {"tokens": batch.labelled.sum()}

    @abstractmethod
    def loss(
        self, outputs: Outputs, batch: Batch, totals: Mapping[str, float]
    ) -> Tensor | tuple[Tensor, Mapping[str, Tensor | float]]:
        """This micro-batch's share of the step's loss, perhaps with its shares of some metrics. Shares are summed."""


def check_declarations(objective: Objective) -> None:
    if not isinstance(objective, Objective):
        raise ObjectiveError(f"{objective!r} is no Objective. Subclass hyper_parallel.Objective, and pass an instance.")
    name = type(objective).__name__
    for key in ("needs", "token_fields", "document_fields"):
        if isinstance(names := getattr(objective, key), str):
            raise ObjectiveError(f"{name}.{key} is text, and must be a tuple of names. Write ({names!r},).")
    for output in (each for each in objective.needs if each not in OUTPUTS):
        if output in _NOT_BUILT:
            raise ObjectiveError(f"{name} needs {output}, but {_NOT_BUILT[output]}.")
        raise ObjectiveError(f"{name} needs {output}, which is no output of a model. Use {one_of(OUTPUTS)}.")
    if not objective.needs:
        raise ObjectiveError(f"{name} needs nothing of the model, so its loss has no gradient. Use {one_of(OUTPUTS)}.")
    if "cross_entropy" in objective.needs and len(set(objective.needs)) > 1:
        raise ObjectiveError(f"{name} needs cross_entropy beside other outputs. Use -outputs.logprobs.sum() for it.")
    for field in set(objective.token_fields) & set(objective.document_fields):
        raise ObjectiveError(f"{name} has {field} in both token_fields and document_fields. Leave it in one.")
