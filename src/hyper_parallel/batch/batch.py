"""A micro-batch, and the ways of cutting it up without changing its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hyper_parallel.errors import DataError

IGNORE = -100
"""The label of a token that is not trained on."""


@dataclass(frozen=True)
class Batch:
    """All tensors are `[rows, length]` and on the host, where looking at them stalls no device."""

    input_ids: Tensor
    targets: Tensor
    """The token that each position predicts, or `IGNORE`."""
    is_real: Tensor
    """False on padding."""
    position_ids: Tensor | None = None
    """Only where they differ from the model's default, a count from 0."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the model is given, such as images."""
    origins: Tensor | None = None
    """Only where rows were cut up or joined: `[original rows, rows * length]`, true on each one's real tokens."""
    came_with_positions: bool = False

    @classmethod
    def parse(cls, batch: Mapping[str, Any]) -> Self:
        """From a model's usual inputs, with `labels` that line up with `input_ids`, or `shift_labels`."""
        extras = {key: value for key, value in batch.items() if value is not None}
        input_ids, labels, targets, mask = (
            extras.pop(key).cpu() if key in extras else None
            for key in ("input_ids", "labels", "shift_labels", "attention_mask")
        )
        if input_ids is None or input_ids.ndim != 2 or (labels is None and targets is None):
            raise DataError(
                f"A micro-batch needs input_ids of shape [rows, length], and labels or shift_labels; got {list(batch)}."
            )
        for name, tensor in (("labels", labels), ("shift_labels", targets), ("attention_mask", mask)):
            if tensor is not None and tensor.shape != input_ids.shape:
                raise DataError(f"{name} has shape {list(tensor.shape)}, but input_ids has {list(input_ids.shape)}.")
        is_real = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        positions, has_positions = None, "position_ids" in extras and extras["position_ids"].ndim == 2
        if has_positions:
            positions = _unless_default(extras.pop("position_ids").cpu().expand_as(input_ids))
        if targets is None:
            assert labels is not None
            next_is_new = _is_new_document(positions, is_real)[:, 1:]
            targets = functional.pad(labels[:, 1:].masked_fill(next_is_new, IGNORE), (0, 1), value=IGNORE)
        return cls(input_ids, targets, is_real, positions, extras, came_with_positions=has_positions)

    @classmethod
    def filler(cls) -> Self:
        """For a rank that has run out of rows, but must take part in the others' collectives."""
        input_ids = torch.zeros(1, 8, dtype=torch.int64, device="cpu")
        is_real = torch.ones_like(input_ids, dtype=torch.bool)
        return cls(input_ids, torch.full_like(input_ids, IGNORE), is_real, origins=~is_real)

    @property
    def tokens(self) -> int:
        return int(self.is_real.sum())

    @property
    def labelled_tokens(self) -> int:
        return int((self.targets != IGNORE).sum())

    @property
    def positions(self) -> Tensor:
        return _default_positions(self.input_ids) if self.position_ids is None else self.position_ids

    @property
    def row_members(self) -> Tensor:
        """`origins`, wherever they stand."""
        return torch.block_diag(*self.is_real) if self.origins is None else self.origins

    @property
    def is_packed(self) -> bool:
        return bool(_is_new_document(self.position_ids, self.is_real).any())

    @property
    def may_be_packed(self) -> bool:
        """Also where each row happens to be one document, so that all batches of a run can share a compiled graph."""
        return self.came_with_positions or self.is_packed

    @property
    def document_starts(self) -> Tensor:
        """For each token, the index of its document's first, with the rows end to end. Padding joins the last."""
        is_first = _is_new_document(self.position_ids, self.is_real)
        is_first[:, 0] = True
        return (torch.arange(is_first.numel(), device="cpu").view_as(is_first) * is_first).cummax(1).values

    @property
    def padding_is_harmless(self) -> bool:
        """Whether a causal model needs no mask: padding only follows the real tokens, and is not trained on."""
        follows_padding = self.is_real[:, 1:] & ~self.is_real[:, :-1]
        return not follows_padding.any() and bool((self.targets[~self.is_real] == IGNORE).all())

    def rows(self) -> list[Self]:
        """Each row that has real tokens, without its padding."""
        if len(self.input_ids) == 1 and self.is_real.all():
            return [self]
        return [self._take(row, real.nonzero()[:, 0]) for row, real in enumerate(self.is_real) if real.any()]

    def documents(self) -> list[Self]:
        """Each document as a row of its own."""
        numbers = _is_new_document(self.position_ids, self.is_real).cumsum(1)
        return [
            self._take(row, (real & (numbers[row] == number)).nonzero()[:, 0])
            for row, real in enumerate(self.is_real)
            for number in numbers[row][real].unique()
        ]

    @classmethod
    def stack(cls, rows: Sequence[Self]) -> Self:
        """Single rows as one micro-batch, padded on the right."""
        input_ids = pad_sequence([row.input_ids[0] for row in rows], batch_first=True)
        targets = pad_sequence([row.targets[0] for row in rows], batch_first=True, padding_value=IGNORE)
        is_real = pad_sequence([row.is_real[0] for row in rows], batch_first=True)
        positions = _default_positions(input_ids).clone()
        for line, row in zip(positions, rows, strict=True):
            if row.position_ids is not None:
                line[: row.input_ids.size(1)] = row.position_ids[0]
        return cls(input_ids, targets, is_real, _unless_default(positions))

    def _take(self, row: int, columns: Tensor) -> Self:
        if self.extras:
            raise DataError(
                f"Here a micro-batch must be cut into its rows or documents, and {', '.join(self.extras)} cannot be "
                "cut with them. Give one row without padding or packing in each, and do not use parallel.cp."
            )
        if (self.targets[row][~self.is_real[row]] != IGNORE).any():
            raise DataError(
                "Here a micro-batch must be run without its padding, but a padding token has to predict a label. "
                "Set the labels of the padding, and of the first token after it, to -100."
            )
        input_ids, targets, is_real = (
            each[row, columns][None] for each in (self.input_ids, self.targets, self.is_real)
        )
        return type(self)(input_ids, targets, is_real, _unless_default(self.positions[row, columns][None]))


def _default_positions(like: Tensor) -> Tensor:
    return torch.arange(like.size(1), device=like.device).expand_as(like)


def _unless_default(positions: Tensor) -> Tensor | None:
    return None if positions.equal(_default_positions(positions)) else positions


def _is_new_document(positions: Tensor | None, is_real: Tensor) -> Tensor:
    """True where a document follows another in its row."""
    if positions is None:
        return torch.zeros_like(is_real)
    restarts = (positions[:, 1:] != positions[:, :-1] + 1) & is_real[:, 1:] & is_real[:, :-1]
    return functional.pad(restarts, (1, 0))
