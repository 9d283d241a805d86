"""A micro-batch as one sequence, dealt out to the ranks."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.batch import IGNORE, Batch
from hyper_parallel.core.attention.documents import Documents
from hyper_parallel.core.attention.masks import MaskFunction, first_keys
from hyper_parallel.errors import DataError


@dataclass
class Sequence:
    input_ids: Tensor
    targets: Tensor
    positions: Tensor
    document_starts: Tensor
    """For each token, the index of its document's first."""
    row_members: Tensor
    """`[rows, tokens]`, true on the tokens that came from each row of the micro-batch."""
    _first_keys: dict[MaskFunction | None, Tensor] = field(default_factory=dict)
    _documents: dict[MaskFunction | None, Documents | None] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Batch, multiple_of: int) -> Self:
        """Padded with documents of one unlabelled token."""
        gaps = (batch.is_real[:, 1:] & ~batch.is_real[:, :-1]).sum(1) + batch.is_real[:, 0]
        if (gaps > 1).any():
            raise DataError("With parallel.cp, attention_mask may hide tokens only at the start and the end of a row.")
        documents = batch.documents() or [Batch.filler()]
        padding = -sum(each.tokens for each in documents) % multiple_of

        def joined(parts: list[Tensor], value: int) -> Tensor:
            return functional.pad(torch.cat(parts, 1)[0], (0, padding), value=value)

        lengths = torch.tensor([each.tokens for each in documents] + [1] * padding, device="cpu")
        row_lengths = batch.row_members.sum(1)
        from_start = torch.arange(int(lengths.sum()), device="cpu") - (row_lengths.cumsum(0) - row_lengths)[:, None]
        return cls(
            joined([each.input_ids for each in documents], 0),
            joined([each.targets for each in documents], IGNORE),
            joined([each.positions for each in documents], 0),
            (lengths.cumsum(0) - lengths).repeat_interleave(lengths),
            (from_start >= 0) & (from_start < row_lengths[:, None]),
        )

    def __len__(self) -> int:
        return len(self.input_ids)

    def part(self, chunks: list[range]) -> Batch:
        own = torch.cat([torch.arange(chunk.start, chunk.stop, device="cpu") for chunk in chunks])[None]
        # Among the extras, the positions reach the model as they are, and are not taken for documents.
        is_real, extras = torch.ones_like(own, dtype=torch.bool), {"position_ids": self.positions[own]}
        return Batch(self.input_ids[own], self.targets[own], is_real, None, extras, self.row_members[:, own[0]])

    def first_keys(self, mask: MaskFunction | None) -> Tensor:
        """For each token, the index of the first key that it sees."""
        if mask not in self._first_keys:
            starts = self.document_starts
            self._first_keys[mask] = starts if mask is None else first_keys(mask, starts)
        return self._first_keys[mask]

    def documents(self, mask: MaskFunction | None) -> Documents | None:
        """If the mask is causal, a window or chunks."""
        if mask not in self._documents:
            firsts = self.first_keys(mask)[None]
            window = int((torch.arange(len(self), device="cpu") - firsts).max()) + 1
            self._documents[mask] = Documents.seeing(firsts, None) or Documents.seeing(firsts, window)
        return self._documents[mask]
