"""Reading a collator's batch as the stock model would: which tokens are real, and which see each other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.batch import IGNORE, Batch
from hyper_parallel.errors import DataError


def read_rows(inputs: Mapping[str, Any], has_flash_attention: bool) -> Batch:
    """Its positions only mark the documents: they count from 0 in each. Without labels, nothing is labelled."""
    input_ids, labels, targets, mask, positions = (
        None if inputs.get(key) is None else inputs[key].cpu()
        for key in ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")
    )
    assert input_ids is not None
    if targets is None:
        labels = torch.full_like(input_ids, IGNORE) if labels is None else labels
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    is_real = torch.ones_like(input_ids, dtype=torch.bool)
    follows_on = is_real[:, 1:]
    if mask is not None and mask.ndim == 4:
        is_real, follows_on = _read_square_mask(mask)
    elif mask is not None and not (has_flash_attention and bool((mask == 1).all())):
        is_real = mask != 0
        if has_flash_attention:  # LlamaFactory numbers the documents
            follows_on = mask[:, 1:] == mask[:, :-1]
    elif positions is not None and (positions.ndim == 2 or len(positions) == 4):
        of_text = positions if positions.ndim == 2 else positions[0]  # the other three place image patches
        follows_on = of_text.expand_as(input_ids).diff() == 1
    columns = torch.arange(input_ids.size(1), device="cpu")
    counted = columns - _first_columns(follows_on | ~is_real[:, 1:] | ~is_real[:, :-1])
    return Batch(input_ids, targets, is_real, None if bool((counted == columns).all()) else counted)


def _first_columns(follows_on: Tensor) -> Tensor:
    """For each token, where its document starts."""
    starts = functional.pad(~follows_on, (1, 0))
    return (starts * torch.arange(starts.size(1), device="cpu")).cummax(1).values


def _read_square_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    sees = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    is_real, follows_on = sees.diagonal(0, 1, 2), sees.diagonal(-1, 1, 2)
    from_start = torch.arange(sees.size(2), device="cpu") >= _first_columns(follows_on)[..., None]
    if mask.size(1) > 1 or not sees[is_real].equal(from_start.tril()[is_real]):
        raise DataError(
            "With context parallelism, a 4-D attention_mask must be causal within documents that lie side by side. "
            "Use cp=1 for this one."
        )
    return is_real, follows_on
