"""Applying an objective to a step's micro-batches, and holding it to its rules."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from hyper_parallel.batch import Batch
from hyper_parallel.core.communication.agreement import on_all_ranks
from hyper_parallel.core.communication.collectives import groups_of, reduce_over
from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.errors import ObjectiveError
from hyper_parallel.objectives import CrossEntropy, Objective, Outputs
from hyper_parallel.platform import get_platform

REFERENCE_LOGPROBS = "reference_logprobs"
_LOSS = "loss"
_TOKEN_COUNTS = ("tokens", "labelled_tokens", "computed_tokens")
STEP_METRICS = (_LOSS, *_TOKEN_COUNTS, "aux_loss", "expert_imbalance", "ep_imbalance", "swapped_gib")


def counts_of(objective: Objective) -> Callable[[Batch], dict[str, float]]:
    def count(batch: Batch) -> dict[str, float]:
        counts = _numbers(objective.counts(batch), f"{type(objective).__name__}.counts")
        return {name: torch.as_tensor(each, device="cpu").item() + 0 for name, each in counts.items()}

    return count


class StepLoss:
    """The objective runs on detached outputs, so that neither its graph nor its faults reach the model's backward."""

    def __init__(self, objective: Objective, totals: Mapping[str, float], meshes: Meshes) -> None:
        self._objective, self._totals, self._meshes = objective, _Totals(totals), meshes
        self._name, self._device = f"{type(objective).__name__}.loss", get_platform().device
        self._wants_gradients, self._has_gradient = torch.is_grad_enabled(), False
        self._sums: dict[str, Tensor] = {}
        self._failure: Exception | None = None

    def add_share(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """Returns the gradients of the outputs. A failure waits for `finish`, since other ranks wait for this one."""
        try:
            with torch.set_grad_enabled(self._wants_gradients):
                return None if self._failure else self._apply(batch, outputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._failure = error
            return None

    def finish(self, expects_gradient: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """All ranks call it. Gives the loss and the metrics, summed over the step."""

        def report() -> tuple[list[str], bool]:
            if self._failure:
                raise self._failure
            return list(self._sums), self._has_gradient

        if type(self._objective) is CrossEntropy:  # it keeps the rules and has no metrics, so the ranks need not ask
            ranks = [(report()[0], True)]
        else:
            ranks = on_all_ranks(report, groups_of(self._meshes.named))
        if expects_gradient and not any(has_gradient for _, has_gradient in ranks):
            raise ObjectiveError(f"{self._name} has no gradient. Compute it from the outputs, without detach or item.")
        names = list(dict.fromkeys([_LOSS, *(name for own, _ in ranks for name in own)]))
        zero = torch.zeros((), device=self._device)
        is_counted = self._meshes.named["cp"].get_local_rank() == 0  # the others have the same shares
        sums = torch.stack([self._sums.get(name, zero) if is_counted else zero for name in names])
        loss, *metrics = reduce_over(sums, groups_of(self._meshes.sharding) + groups_of(self._meshes.named["pp"]))
        return loss, dict(zip(names[1:], metrics, strict=True))

    def _apply(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        trained = outputs.keys() - {REFERENCE_LOGPROBS}
        leaves = {name: outputs[name].requires_grad_(self._wants_gradients) for name in trained}
        result = self._objective.loss(Outputs(**outputs), batch.to(self._device), self._totals)
        share, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not _is_scalar(share):
            raise ObjectiveError(
                f"{self._name} returned {_described(share)}, and must return a scalar, or one and a dict of metrics. "
                "Sum over the micro-batch, and divide by one of the totals."
            )
        for name in (name for name in _numbers(metrics, f"The metrics of {self._name}") if name in STEP_METRICS):
            raise ObjectiveError(f"{self._name} has a metric {name}, and so has the step. Give it another name.")
        for name, value in {_LOSS: share, **metrics}.items():
            value = get_platform().send(torch.as_tensor(value).detach().float())
            self._sums[name] = value + self._sums.get(name, 0)
        if not (isinstance(share, Tensor) and share.requires_grad):
            return None
        if _depends_on_others(share, list(leaves.values())):
            raise ObjectiveError(
                f"{self._name} uses a tensor that needs a gradient and is none of its outputs, such as a parameter. "
                "No rank would train that. Detach it."
            )
        self._has_gradient = True
        gradients = torch.autograd.grad(share, list(leaves.values()), allow_unused=True)
        return {name: each for name, each in zip(leaves, gradients, strict=True) if each is not None}


class _Totals(dict[str, float]):
    def __missing__(self, name: str) -> NoReturn:
        raise ObjectiveError(f"The totals have {list(self)}, and no {name}. Return it from the objective's counts.")


def _depends_on_others(share: Tensor, leaves: list[Tensor]) -> bool:
    return bool(leaves_among(upstream([torch.autograd.graph.get_gradient_edge(share).node])) - set(leaves))


def _numbers(values: Any, source: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ObjectiveError(f"{source} must give a dict from names to numbers, and gave {_described(values)}.")
    for name in (name for name, value in values.items() if not _is_scalar(value)):
        raise ObjectiveError(f"{source} gave {_described(values[name])} for {name}. Sum it to one number.")
    return values


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, Real)


def _described(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
