"""An objective is a formula on whole documents. It knows nothing of ranks, layouts, chunks or schedules."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, get_args

from torch import Tensor

from hyper_parallel.batch import Batch, Records
from hyper_parallel.errors import DataError, ObjectiveError, one_of

OUTPUTS = ("logprobs", "entropy", "logits", "cross_entropy", "values", "reference_logprobs", "divergence")

Totals = Mapping[str, float]
Share = Tensor | tuple[Tensor, Mapping[str, Tensor | float]]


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
    values: Tensor
    """`[rows, length]`: a value head's, on the hidden state of each token itself."""
    reference_logprobs: Tensor
    """`[rows, length]`: the reference model's `logprobs`. They have no gradient."""
    divergence: Tensor
    """`[rows, length]`: between the teacher's distribution for each token and the model's."""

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
    records: Records = "text"
    """Of `pairs`, documents alternate: the prompt with its chosen answer, and then with its rejected one."""
    is_separable: bool = False
    """Whether the loss is a sum of one term for each record. If so, `loss` may get any records of a micro-batch."""
    scores_mismatched: bool = False
    """Then `totals["mismatched"]` sums `logprobs - reference_logprobs` of each prompt with another's answer."""

    def relabel(self, batch: Batch) -> Batch:
        """Before all else, on the host: for a loss on other tokens than the data has labelled."""
        return batch

    def counts(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """On the host, before any forward. Their sums over the whole step and all ranks are the `totals` of `loss`."""
        return {"tokens": batch.labelled.sum()}

    @abstractmethod
    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        """This micro-batch's share of the step's loss, perhaps with its shares of some metrics. Shares are summed."""


def batch_for(objective: Objective, inputs: Mapping[str, Any]) -> Batch:
    batch = Batch.parse(inputs, objective.token_fields, objective.document_fields)
    if objective.records == "pairs" and batch.document_count % 2:
        raise DataError(
            f"{type(objective).__name__} takes pairs, and a micro-batch has {batch.document_count} documents. Give "
            "each prompt with its chosen answer and then with its rejected one, as two rows or packed into one."
        )
    return objective.relabel(batch)


def data_needs(objective: Objective) -> dict[str, Any]:
    """As arguments of `prepare_data`."""
    declared = {key: getattr(objective, key) for key in ("token_fields", "document_fields", "records")}
    return declared | {"needs_endings": "values" in objective.needs}


def check_declarations(objective: Objective) -> None:
    if not isinstance(objective, Objective):
        raise ObjectiveError(f"{objective!r} is no Objective. Subclass hyper_parallel.Objective, and pass an instance.")
    name = type(objective).__name__
    for key in ("needs", "token_fields", "document_fields"):
        if isinstance(names := getattr(objective, key), str):
            raise ObjectiveError(f"{name}.{key} is text, and must be a tuple of names. Write ({names!r},).")
    for output in (each for each in objective.needs if each not in OUTPUTS):
        raise ObjectiveError(f"{name} needs {output}, which is no output of a model. Use {one_of(OUTPUTS)}.")
    if not set(objective.needs) - {"reference_logprobs"}:
        raise ObjectiveError(f"{name} needs nothing of the model, so its loss has no gradient. Use {one_of(OUTPUTS)}.")
    if objective.records not in get_args(Records):
        raise ObjectiveError(f"{name}.records is {objective.records!r}. Use {one_of(get_args(Records))}.")
    if "cross_entropy" in objective.needs and len(set(objective.needs)) > 1:
        raise ObjectiveError(f"{name} needs cross_entropy beside other outputs. Use -outputs.logprobs.sum() for it.")
    for field in set(objective.token_fields) & set(objective.document_fields):
        raise ObjectiveError(f"{name} has {field} in both token_fields and document_fields. Leave it in one.")
