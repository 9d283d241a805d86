"""The other side of a comparison: the stock model in one process."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from hyper_parallel.batch import Batch
from hyper_parallel.config import ModelConfig
from hyper_parallel.data import IGNORE, Row, collate
from hyper_parallel.models.analysis.probe import Behaviour
from hyper_parallel.models.building.build import kernel_choices
from hyper_parallel.models.building.hub import pinned
from hyper_parallel.models.building.initial_values import seed_for
from hyper_parallel.models.building.lora import add_adapters
from hyper_parallel.models.mixers.position_tables import Spans, is_position_table, tables_by_document
from hyper_parallel.objectives import CrossEntropy, Objective, Outputs
from hyper_parallel.platform import get_platform
from hyper_parallel.verify.rows import batch_of, places_by_document, tokens_at

_NOISE = 0.02


@torch.no_grad()
def save_perturbed(config: Any, settings: ModelConfig, folder: Path, seed: int) -> None:
    """Random weights, none of them zero or constant: a fault could hide behind those."""
    transformers_logging.disable_progress_bar()
    with get_platform("cpu").seeded(seed):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), **_options(settings))
        for param in model.parameters():
            param += _NOISE * torch.randn_like(param)
    model.save_pretrained(folder)


def load_stock(config: Any, settings: ModelConfig, dtype: torch.dtype = torch.float32) -> nn.Module:
    transformers_logging.disable_progress_bar()
    options = _options(settings) | {"dtype": dtype, "use_kernels": False} | pinned(settings.path)
    if dtype != torch.float32:  # the grouped product is among the kernels in doubt, and refuses some widths
        options.setdefault("experts_implementation", "eager")
    model = AutoModelForCausalLM.from_pretrained(settings.path, config=copy.deepcopy(config), **options)
    if settings.lora:
        model = add_adapters(model, settings.lora)
        for name, param in model.named_parameters():
            if (value := adapter_value(name, param.shape)) is not None:
                param.data.copy_(value)
    return model.train()


def adapter_value(name: str, shape: Sequence[int]) -> Tensor | None:
    """The same on both sides, and not zero: a zero factor gives the other one no gradient."""
    if ".lora_" not in name or "magnitude" in name:
        return None
    return _NOISE * torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed_for(name, 0)))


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
    stock: Any, micro_batches: Sequence[Sequence[Row]], behaviour: Behaviour, objective: Objective
) -> dict[str, float]:
    """Give `stock` the gradients of a step, each document on its own. Returns the `loss` and the objective's metrics.

    What is there several times runs once.
    """
    rows, groups = Counter(chain(*micro_batches)), Counter(map(tuple, micro_batches))
    labelled = sum(int((row.shift_labels != IGNORE).sum()) for row in rows.elements())
    totals, sums = Counter[Any](), Counter[Any]()
    for group, times in groups.items():
        totals.update({name: times * _number(n) for name, n in objective.counts(batch_of(group, objective)).items()})
    if objective.is_separable:
        groups = Counter({(document,): times for row, times in rows.items() for document in _documents(row)})
    for group, times in groups.items():
        outputs = Outputs(**_outputs(stock, group, behaviour, objective.needs))
        result: Any
        if type(objective) is CrossEntropy:  # our own formula is among what is in doubt
            result = outputs.cross_entropy / labelled
        else:
            result = objective.loss(outputs, batch_of(group, objective).to(stock.device), dict(totals))
        share, metrics = result if isinstance(result, tuple) else (result, {})
        if isinstance(share, Tensor) and share.requires_grad:
            (share * times).backward()
        sums.update({name: times * _number(value) for name, value in {"loss": share, **metrics}.items()})
    tokens = sum(map(len, rows.elements()))
    for row, times in rows.items() if behaviour.balance_weight else ():
        (behaviour.balance_weight * _balance_loss(stock, row) * (times * len(row) / tokens)).backward()
    return dict(sums)


def _outputs(stock: Any, rows: Sequence[Row], behaviour: Behaviour, needs: Sequence[str]) -> dict[str, Tensor]:
    """As an objective sees those of a micro-batch."""
    if "cross_entropy" in needs:
        documents = [each for row in rows for each in _documents(row) if (each.shift_labels != IGNORE).any()]
        losses = (_summed_loss(stock, each, behaviour) for each in documents)
        return {"cross_entropy": sum(losses, torch.zeros((), device=stock.device))}
    by_row = [[_by_token(stock, each, needs) for each in _documents(row)] for row in rows]
    return {
        name: pad_sequence([torch.cat([each[name] for each in row]) for row in by_row], batch_first=True)
        for name in needs
    }


def _by_token(stock: Any, document: Row, needs: Sequence[str]) -> dict[str, Tensor]:
    targets = torch.tensor(document.shift_labels, device=stock.device)
    (predicting,) = (targets != IGNORE).nonzero(as_tuple=True)
    logits = _run(stock, document).logits[0, predicting].float()
    found = {"logits": logits, "logprobs": -functional.cross_entropy(logits, targets[predicting], reduction="none")}
    if "entropy" in needs:
        found["entropy"] = -(logits.softmax(1) * logits.log_softmax(1).nan_to_num(torch.nan, neginf=0)).sum(1)
    empty = {name: found[name].new_zeros(len(document), *found[name].shape[1:]) for name in needs}
    return {name: empty[name].index_put((predicting + 1,), found[name]) for name in needs}


def _summed_loss(stock: Any, document: Row, behaviour: Behaviour) -> Tensor:
    targets = torch.tensor(document.shift_labels, device=stock.device)
    if behaviour.loss_is_cross_entropy:
        return functional.cross_entropy(_run(stock, document).logits[0].float(), targets, reduction="sum")
    output = _run(stock, document, labels=(targets.roll(1) if behaviour.shifts_labels else targets)[None])
    mean = output.loss - (behaviour.balance_weight * output.aux_loss if behaviour.has_balance_loss else 0)
    return mean * (targets != IGNORE).sum()


def _balance_loss(stock: Any, row: Row) -> Tensor:
    """Its formula needs a row's documents in one forward."""
    inputs = {name: collate(_documents(row))[name].to(stock.device) for name in ("input_ids", "attention_mask")}
    spans = Spans.of(Batch.parse(inputs | {"labels": inputs["input_ids"]}))
    with _forgetting(stock), tables_by_document(stock, spans):
        return stock(**inputs, use_cache=False).aux_loss


def _run(stock: Any, document: Row, **inputs: Tensor) -> Any:
    with _forgetting(stock):
        return stock(input_ids=torch.tensor(document.input_ids, device=stock.device)[None], use_cache=False, **inputs)


def _documents(row: Row) -> list[Row]:
    return [tokens_at(row, [places]) for places in places_by_document(row)]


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


def _options(settings: ModelConfig) -> dict[str, Any]:
    return {"dtype": torch.float32, "trust_remote_code": settings.trust_remote_code, **kernel_choices(settings)}
