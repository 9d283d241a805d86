"""The other side of a comparison: the stock model in one process."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from hyper_parallel.batch import Batch
from hyper_parallel.config import ModelConfig
from hyper_parallel.data import IGNORE, Row
from hyper_parallel.models.analysis.probe import Behaviour
from hyper_parallel.models.build import kernel_choices
from hyper_parallel.models.hub import pinned
from hyper_parallel.models.initial_values import seed_for
from hyper_parallel.models.lora import add_adapters
from hyper_parallel.models.mixers.position_tables import Spans, is_position_table, tables_by_document
from hyper_parallel.platform import get_platform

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
    """Give `stock` the gradients of a step on `rows`, each document on its own, and return the loss.

    A row that is there several times runs once.
    """
    device = stock.device
    labelled, tokens = sum(int((row.shift_labels != IGNORE).sum()) for row in rows), sum(map(len, rows))
    total, tables = 0.0, [module for module in stock.modules() if is_position_table(module)]
    for row, times in Counter(rows).items():
        starts = np.flatnonzero(row.position_ids == 0)[1:].tolist()
        ids, targets = (
            torch.tensor(each, device=device).tensor_split(starts) for each in (row.input_ids, row.shift_labels)
        )
        for document, document_targets in zip(ids, targets, strict=True):
            if (document_targets != IGNORE).any():
                with _forgetting(tables):
                    loss = _summed_loss(stock, document, document_targets, behaviour) * (times / labelled)
                loss.backward()
                total += loss.item()
        if behaviour.balance_weight:
            mask = pad_sequence([torch.ones_like(document) for document in ids], batch_first=True)
            inputs = {"input_ids": pad_sequence(list(ids), batch_first=True), "attention_mask": mask}
            spans = Spans.of(Batch.parse(inputs | {"labels": inputs["input_ids"]}))
            with _forgetting(tables), tables_by_document(stock, spans):  # the formula needs them in one forward
                output = stock(**inputs, use_cache=False)
            (behaviour.balance_weight * output.aux_loss * (times * len(row) / tokens)).backward()
    return total


@contextmanager
def _forgetting(tables: Sequence[nn.Module]) -> Iterator[None]:
    """Dynamic NTK would keep a long document's frequencies for the next."""
    before = [
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(table).items()}
        for table in tables
    ]
    yield
    for table, state in zip(tables, before, strict=True):
        vars(table).clear()
        vars(table).update(state)


def _summed_loss(stock: Any, input_ids: Tensor, targets: Tensor, behaviour: Behaviour) -> Tensor:
    if behaviour.loss_is_cross_entropy:
        logits = stock(input_ids=input_ids[None], use_cache=False).logits[0]
        return functional.cross_entropy(logits.float(), targets, reduction="sum")
    labels = targets.roll(1) if behaviour.shifts_labels else targets
    output = stock(input_ids=input_ids[None], labels=labels[None], use_cache=False)
    mean = output.loss - (behaviour.balance_weight * output.aux_loss if behaviour.has_balance_loss else 0)
    return mean * (targets != IGNORE).sum()


def _options(settings: ModelConfig) -> dict[str, Any]:
    return {"dtype": torch.float32, "trust_remote_code": settings.trust_remote_code, **kernel_choices(settings)}
