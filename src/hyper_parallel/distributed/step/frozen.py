"""The frozen models of a step: whether they suit the policy, and the reference's log-probabilities."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.batch import Batch, Records
from hyper_parallel.core.communication.agreement import on_all_ranks
from hyper_parallel.core.communication.collectives import groups_of
from hyper_parallel.distributed.apply import has_plan, parallelism_of, plan_of, probe_on_ranks
from hyper_parallel.distributed.mesh import AXES
from hyper_parallel.distributed.step.group import Score
from hyper_parallel.distributed.step.loss import REFERENCE_LOGPROBS
from hyper_parallel.distributed.step.schedule import MicroBatches
from hyper_parallel.errors import ConfigError, DataError, ObjectiveError
from hyper_parallel.models.peft_private import adapter_layers, adapters_off
from hyper_parallel.objectives import Objective
from hyper_parallel.objectives.base import batch_for
from hyper_parallel.platform import get_platform

MOST_PADDING = 512
"""Entries by which two heads for one tokenizer may differ."""

_INDEX = "reference_index"
_CHECKED_ATTRIBUTE = "_hyper_parallel_is_own_reference"
_WAY_OUT = "Pass a parallel copy of the starting model as reference=, or give each micro-batch reference_logprobs."


def check_frozen(model: nn.Module, objective: Objective, role: str, frozen: nn.Module | None, output: str) -> None:
    """All ranks call it. `frozen` is the argument `role`, from which an objective gets that `output`."""
    if frozen is None:
        return
    if output not in objective.needs:
        raise ObjectiveError(
            f"There is a {role}, but {type(objective).__name__} does not need {output}. Leave out {role}=."
        )
    if frozen is model:
        raise ConfigError(f"The {role} is the model that is trained. Pass a copy from before parallelize.")
    if not has_plan(frozen):
        raise ConfigError(f"The {role} is not parallel. Call parallelize({role}, strategy) with the model's strategy.")
    ours, theirs = plan_of(model).strategy, plan_of(frozen).strategy
    for key in (key for key in (*AXES, "pp_schedule") if getattr(ours, key) != getattr(theirs, key)):
        raise ConfigError(
            f"The {role} has {theirs.setting(key)}, and the model {ours.setting(key)}. Give both the same strategy."
        )
    own_size, size = (probe_on_ranks(each).vocabulary_size for each in (model, frozen))
    if abs(size - own_size) > MOST_PADDING:
        raise ConfigError(
            f"The {role} {plan_of(frozen).architecture} has a vocabulary of {size:,} tokens, and the model one of "
            f"{own_size:,}. Use a {role} with the same tokenizer."
        )


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Each module then goes back to its own mode."""
    were_training = [module for module in model.modules() if module.training]
    for module in were_training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in were_training:
            vars(module)["training"] = True


@contextmanager
def scoring(model: nn.Module) -> Iterator[None]:
    """Training goes on afterwards as if this had not been, with the same random numbers."""
    with without_dropout(model), torch.no_grad(), get_platform().seeded(0):
        yield


@contextmanager
def as_reference(model: nn.Module, reference: nn.Module | None) -> Iterator[nn.Module]:
    """All ranks enter it. Without a `reference`, it is the `model` with its adapters off."""
    if reference is None and _CHECKED_ATTRIBUTE not in vars(model):
        probe_on_ranks(model)  # with them on, as it trains
        on_all_ranks(lambda: _check_adapters(model), groups_of(parallelism_of(model).meshes.named))
        vars(model)[_CHECKED_ATTRIBUTE] = True
    scorer = model if reference is None else reference
    with scoring(scorer), adapters_off(model) if reference is None else nullcontext():
        yield scorer


def logprobs_at_head(model: nn.Module, batches: Iterable[Batch], records: Records = "text") -> list[Tensor]:
    """For each batch, `[rows, length]`. In a pipeline, the ranks that lack the head have zeros."""
    step = MicroBatches(model, batches, ("logprobs",), records=records)
    found = {batch: torch.zeros(batch.input_ids.shape, device=get_platform().device) for batch in step.given}

    def keep(batch: Batch, outputs: Mapping[str, Tensor]) -> None:
        found[batch] = outputs["logprobs"]

    step.run(keep)
    return list(found.values())


class ReferenceLogprobs:
    """Of one step's micro-batches. They stay on the device, and each token carries only its index among them.

    So they follow however the step cuts a micro-batch, and the host does not wait for the reference.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._tokens = objective, 0
        self._by_batch: dict[Batch, Tensor | None] = {}

    def parse(self, inputs: Mapping[str, Any]) -> Batch:
        given = inputs.get(REFERENCE_LOGPROBS) if isinstance(inputs, Mapping) else None
        if given is not None and REFERENCE_LOGPROBS not in self._objective.token_fields:
            inputs = {**inputs, REFERENCE_LOGPROBS: None}
        batch = batch_for(self._objective, inputs)
        index = self._tokens + torch.arange(batch.input_ids.numel(), device="cpu").view(batch.input_ids.shape)
        self._tokens += index.numel()
        batch = replace(batch, token_fields={**batch.token_fields, _INDEX: index})
        self._by_batch[batch] = None if given is None else _checked(given, batch)
        return batch

    def is_missing_for(self, batch: Batch) -> bool:
        return self._by_batch[batch] is None

    def compute_missing(self, model: nn.Module, reference: nn.Module | None) -> None:
        """All ranks call it."""
        missing = list(filter(self.is_missing_for, self._by_batch))
        with as_reference(model, reference) as scorer:
            self._by_batch.update(zip(missing, logprobs_at_head(scorer, missing, self._objective.records), strict=True))

    def added_to(self, score: Score) -> Score:
        send = get_platform().send
        parts = [send(each).flatten() for each in self._by_batch.values() if each is not None]
        values = torch.cat(parts) if parts else torch.empty(0)

        def score_with_reference(batch: Batch, outputs: Mapping[str, Tensor]) -> Mapping[str, Tensor] | None:
            own = values[send(batch.token_fields[_INDEX])].where(send(batch.labelled), 0)
            return score(batch, {**outputs, REFERENCE_LOGPROBS: own})

        return score_with_reference


def _checked(given: Any, batch: Batch) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != batch.input_ids.shape:
        found = f"has shape {list(given.shape)}" if isinstance(given, Tensor) else f"is a {type(given).__name__}"
        raise DataError(
            f"{REFERENCE_LOGPROBS} {found}, and must be a tensor of the shape of input_ids, "
            f"{list(batch.input_ids.shape)}. token_logprobs gives that."
        )
    return given.detach().float()


def _check_adapters(model: nn.Module) -> None:
    """Whether turning them off gives the model that training started from."""
    if not (layers := adapter_layers(model)):
        raise ObjectiveError(f"The objective needs a reference, and the model has no adapters to turn off. {_WAY_OUT}")
    of_adapters = tuple(f"{name}.{part}." for name, layer in layers.items() for part in layer.adapter_layer_names)
    for name, param in model.named_parameters():
        if param.requires_grad and not name.startswith(of_adapters):
            raise ObjectiveError(f"{name} is trained, so with its adapters off the model is no reference. {_WAY_OUT}")
    for name, layer in layers.items():
        if getattr(layer, "merged", False):
            raise ObjectiveError(f"The adapter of {name} is merged, and so cannot be turned off. {_WAY_OUT}")
        if "modules_to_save" in layer.adapter_layer_names:
            copies, original = (len(list(each.parameters())) for each in (layer.modules_to_save, layer.original_module))
            if copies and not original:
                raise ObjectiveError(
                    f"{name} is in modules_to_save, and another stage of the pipeline holds its original. {_WAY_OUT}"
                )
