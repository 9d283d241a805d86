"""The other side of a comparison: the stock model in one process."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hyper_parallel.batch import Batch
from hyper_parallel.data import IGNORE, Row, collate
from hyper_parallel.distributed.step.mismatched import mismatched, positions_of
from hyper_parallel.models.analysis.probe import Behaviour
from hyper_parallel.models.heads.values import pooled_before
from hyper_parallel.models.mixers.position_tables import Spans, is_position_table, tables_by_document
from hyper_parallel.models.structure import value_head
from hyper_parallel.objectives import CrossEntropy, Objective, Outputs
from hyper_parallel.objectives.distill import divergence_of
from hyper_parallel.verify.images import TrialImages
from hyper_parallel.verify.rows import batch_of, places_by_document, relabelled, split, tokens_at

MISMATCHED = "totals/mismatched"
"""Compared as a metric, for each document of the step. A formula may clamp it, and then hides a wrong one."""


def rounding_otherwise(stock: Any, seed: int, precision: str) -> AbstractContextManager[object]:
    """Move embedded values to a neighbour, a tenth in bf16 and all in fp32. All later rounding falls differently."""
    share, step = (1.0, 2**-23) if precision == "fp32" else (0.1, 2**-8)
    generator = torch.Generator().manual_seed(seed)

    def nudge(_module: nn.Module, _args: Any, embedded: Tensor) -> Tensor:
        drawn = torch.rand(embedded.shape, generator=generator, device="cpu").to(embedded.device)
        steps = (drawn > 1 - share / 2).float() - (drawn < share / 2).float()
        return (embedded * (1 + steps * step)).to(embedded.dtype)

    return stock.get_input_embeddings().register_forward_hook(nudge)


def stock_backward(stock: Any, rows: Sequence[Row], behaviour: Behaviour) -> float:
    """Give `stock` the gradients of the cross-entropy of `rows`, and return that loss."""
    return stock_step(stock, [[row] for row in rows], behaviour, CrossEntropy())["loss"]


def stock_step(
    stock: Any,
    micro_batches: Sequence[Sequence[Row]],
    behaviour: Behaviour,
    objective: Objective,
    reference: Any = None,
    teacher: Any = None,
    images: TrialImages | None = None,
) -> dict[str, float]:
    """Give `stock` the gradients of a step, each document on its own. Returns the `loss` and the objective's metrics.

    What is there several times runs once. Without a `reference`, that is `stock` with its adapters off.
    """
    given = Counter(tuple(each) for each in micro_batches)
    groups = Counter({tuple(relabelled(each, objective)): times for each, times in given.items()})
    rows, models = Counter(chain(*groups.elements())), _Models(stock, reference, teacher, images)
    labelled = sum(int((row.shift_labels != IGNORE).sum()) for row in rows.elements())
    totals, sums = cast(tuple[Any, Any], (Counter(), Counter()))  # of floats, which its stubs do not allow
    for group, times in groups.items():
        totals.update({name: times * _number(n) for name, n in objective.counts(batch_of(group, objective)).items()})
    if objective.scores_mismatched:
        documents = [document for row in rows.elements() for document in split(row)]
        totals["mismatched"] = _mismatched_total(models, documents)
        sums[MISMATCHED] = totals["mismatched"] / len(documents)
    if objective.is_separable:
        groups = Counter({(each,): times for row, times in rows.items() for each in split(row, objective.records)})
    for group, times in groups.items():
        batch, found = batch_of(group, objective), _outputs(models, group, behaviour, objective)
        if "values" in found:
            pad = stock.config.get_text_config().pad_token_id
            batch = batch if pad is None else pooled_before(pad, batch)
            found["values"] = found["values"].where(batch.labelled.to(stock.device), 0)
        outputs = Outputs(**found)
        result: Any
        if type(objective) is CrossEntropy:  # our own formula is among what is in doubt
            result = outputs.cross_entropy / labelled
        else:
            result = objective.loss(outputs, batch.to(stock.device), dict(totals))
        share, metrics = result if isinstance(result, tuple) else (result, {})
        if isinstance(share, Tensor) and share.requires_grad:
            (share * times).backward()
        sums.update({name: times * _number(value) for name, value in {"loss": share, **metrics}.items()})
    tokens = sum(map(len, rows.elements()))
    for row, times in rows.items() if behaviour.balance_weight else ():
        (behaviour.balance_weight * _balance_loss(models, row) * (times * len(row) / tokens)).backward()
    return dict(sums)


class _Models(NamedTuple):
    policy: Any
    reference: Any
    teacher: Any
    images: TrialImages | None

    def inputs(self, row: Row, stock: Any) -> dict[str, Tensor]:
        if not row.media:
            return {"input_ids": torch.tensor(row.input_ids, device=stock.device)[None]}
        assert self.images is not None
        return {
            name: each.to(stock.device, stock.dtype if each.is_floating_point() else None)
            for name, each in self.images.stock_inputs(row).items()
        }

    def run(self, stock: Any, document: Row, **more: Tensor) -> Any:
        with _forgetting(stock):
            return stock(**self.inputs(document, stock), **more, use_cache=False)

    def logits(self, stock: Any, document: Row) -> Tensor:
        """Those that predict a label."""
        return self.run(stock, document).logits[0, np.flatnonzero(document.shift_labels != IGNORE)].float()


def _outputs(models: _Models, rows: Sequence[Row], behaviour: Behaviour, objective: Objective) -> dict[str, Tensor]:
    """As an objective sees those of a micro-batch."""
    stock, needs = models.policy, objective.needs
    if "cross_entropy" in needs:
        documents = [each for row in rows for each in split(row) if (each.shift_labels != IGNORE).any()]
        losses = (_summed_loss(models, each, behaviour) for each in documents)
        return {"cross_entropy": sum(losses, torch.zeros((), device=stock.device))}
    by_row = [[_by_token(models, each, objective) for each in split(row)] for row in rows]
    return {
        name: pad_sequence([torch.cat([each[name] for each in row]) for row in by_row], batch_first=True)
        for name in needs
    }


def _by_token(models: _Models, document: Row, objective: Objective) -> dict[str, Tensor]:
    stock, needs, found = models.policy, objective.needs, {}
    if "reference_logprobs" in needs:
        with _as_reference(models) as reference:
            found["reference_logprobs"] = _logprobs(models.logits(reference, document), document)
    if "values" not in needs:
        logits = found["logits"] = models.logits(stock, document)
        found["logprobs"] = _logprobs(logits, document)
    if "entropy" in needs:
        found["entropy"] = -(logits.softmax(1) * logits.log_softmax(1).nan_to_num(torch.nan, neginf=0)).sum(1)
    if divergence := divergence_of(objective):
        with torch.no_grad():
            taught = models.logits(models.teacher, document)
        found["divergence"] = _divergence(logits, taught, divergence.beta, divergence.temperature)
    labelled = torch.tensor(np.flatnonzero(document.shift_labels != IGNORE) + 1, device=stock.device)
    lined_up = {
        name: each.new_zeros(len(document), *each.shape[1:]).index_put((labelled,), each)
        for name, each in found.items()
        if name in needs
    }
    return lined_up | ({"values": _values(models, document)} if "values" in needs else {})


def _logprobs(logits: Tensor, document: Row) -> Tensor:
    targets = torch.tensor(document.shift_labels[document.shift_labels != IGNORE], device=logits.device)
    return -functional.cross_entropy(logits, targets, reduction="none")


def _divergence(logits: Tensor, taught: Tensor, beta: float, temperature: float) -> Tensor:
    """The generalised JSD, over the tokens that both heads have."""
    size = min(logits.size(1), taught.size(1))
    ours, theirs = ((each[:, :size] / temperature).log_softmax(1).clamp(min=-1e4) for each in (logits, taught))

    def kl(logs: Tensor, other_logs: Tensor) -> Tensor:
        return functional.kl_div(other_logs, logs, reduction="none", log_target=True).sum(1)

    if beta in (0, 1):
        return kl(ours, theirs) if beta else kl(theirs, ours)
    mixture = torch.logaddexp(ours + math.log1p(-beta), theirs + math.log(beta))
    return beta * kl(theirs, mixture) + (1 - beta) * kl(ours, mixture)


def _values(models: _Models, document: Row) -> Tensor:
    """Of each token. With only one label, all have the score that the stock model gives the text up to there."""
    stock = models.policy
    if len(predicting := np.flatnonzero(document.shift_labels != IGNORE)) == 1:
        text = tokens_at(document, [np.arange(predicting[0] + 2)])
        return models.run(stock, text).logits[0].float().expand(len(document))
    found: list[Tensor] = []
    with cast(nn.Module, value_head(stock)).register_forward_hook(lambda *call: found.append(call[-1])):
        models.run(stock, document)
    return found[0][0, :, 0].float()


@contextmanager
def _as_reference(models: _Models) -> Iterator[Any]:
    with torch.no_grad(), models.policy.disable_adapter() if models.reference is None else nullcontext():
        yield models.policy if models.reference is None else models.reference


@torch.no_grad()
def _mismatched_total(models: _Models, documents: Sequence[Row]) -> float:
    given = [(each.input_ids.tolist(), [IGNORE, *each.shift_labels[:-1].tolist()]) for each in documents]
    positions = positions_of(*(each for each in (models.policy, models.reference) if each is not None))
    keys = ["".join(media.key for _, media in each.media) for each in documents]
    swapped = zip(mismatched(given, positions, keys), documents, strict=True)
    total = 0.0
    for (ids, labels, media), times in Counter(
        (tuple(a), tuple(b), tuple(own.media)) for (a, b), own in swapped
    ).items():
        document = Row(np.array(ids), np.array([*labels[1:], IGNORE]), np.arange(len(ids)), media=media)
        with _as_reference(models) as reference:
            theirs = _logprobs(models.logits(reference, document), document)
        total += times * (_logprobs(models.logits(models.policy, document), document) - theirs).sum().item()
    return total


def _summed_loss(models: _Models, document: Row, behaviour: Behaviour) -> Tensor:
    stock = models.policy
    targets = torch.tensor(document.shift_labels, device=stock.device)
    if behaviour.loss_is_cross_entropy:
        return functional.cross_entropy(models.run(stock, document).logits[0].float(), targets, reduction="sum")
    output = models.run(stock, document, labels=(targets.roll(1) if behaviour.shifts_labels else targets)[None])
    mean = output.loss - (behaviour.balance_weight * output.aux_loss if behaviour.has_balance_loss else 0)
    return mean * (targets != IGNORE).sum()


def _balance_loss(models: _Models, row: Row) -> Tensor:
    """Its formula needs a row's documents in one forward."""
    stock, lengths = models.policy, list(map(len, places_by_document(row)))
    text = {name: collate(split(row))[name].to(stock.device) for name in ("input_ids", "attention_mask")}
    spans = Spans.of(Batch.parse(text | {"labels": text["input_ids"]}))
    inputs = {
        name: pad_sequence(each[0].split(lengths), batch_first=True) if each.shape == (1, len(row)) else each
        for name, each in models.inputs(row, stock).items()
    } | text
    with _forgetting(stock), tables_by_document(stock, spans):
        return stock(**inputs, use_cache=False).aux_loss


def _number(value: Any) -> float:
    return value.item() if isinstance(value, Tensor) else value


@contextmanager
def _forgetting(stock: nn.Module) -> Iterator[None]:
    """Dynamic NTK would keep a long document's frequencies for the next."""
    tables = list(filter(is_position_table, stock.modules()))
    before = [
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(table).items()}
        for table in tables
    ]
    yield
    for table, state in zip(tables, before, strict=True):
        vars(table).clear()
        vars(table).update(state)
