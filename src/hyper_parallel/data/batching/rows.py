"""A row is one or more documents, and at most `seq_len` tokens. One of pairs may have twice that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hyper_parallel.batch import IGNORE, PlacedMedia
from hyper_parallel.data.documents import LABELLED, TOKENS, Document, DocumentArrays


@dataclass(frozen=True, eq=False)
class Row:
    input_ids: NDArray[np.int64]
    shift_labels: NDArray[np.int64]
    """What each token should predict; `IGNORE` at each document's last token."""
    position_ids: NDArray[np.int64]
    """They restart at 0 for each document."""
    token_fields: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """They line up with `input_ids`."""
    document_fields: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """A value for each of its documents."""
    media: Sequence[PlacedMedia] = ()

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows as an index into documents. This is the one place where labels are shifted and positions assigned."""

    documents: DocumentArrays
    members: NDArray[np.int64]
    """The documents of all rows, row by row."""
    ends: NDArray[np.int64]
    """Where each row ends in `members`."""
    tokens: int
    labelled_tokens: int
    longest: int
    """The tokens of the longest row, or with pairs of the longest document."""

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Row:
        documents = [self.documents[member] for member in self._members_of(index).tolist()]
        labels = [(each.tokens if each.labels is None else each.labels)[1:] for each in documents]
        by_token = [name for name, values in documents[0].fields.items() if values.ndim]
        schema = self.documents.schema
        return Row(
            input_ids=np.concatenate([each.tokens for each in documents], dtype=np.int64),
            shift_labels=np.concatenate([part for each in labels for part in (each, [IGNORE])], dtype=np.int64),
            position_ids=np.concatenate([np.arange(len(each.tokens), dtype=np.int64) for each in documents]),
            token_fields={name: np.concatenate([each.fields[name] for each in documents]) for name in by_token},
            document_fields={name: np.stack([each.fields[name] for each in documents]) for name in schema.document},
            media=self._media_in(documents),
        )

    def _media_in(self, documents: Sequence[Document]) -> Sequence[PlacedMedia]:
        if (media_of := self.documents.media_of) is None:
            return ()
        starts = accumulate((len(each.tokens) for each in documents), initial=0)
        return [
            PlacedMedia(start + stretch.start, media_of(stretch.item))
            for start, each in zip(starts, documents, strict=False)
            for stretch in each.media
        ]

    @property
    def records(self) -> int:
        """Its pairs, or else its documents."""
        return len(self.members) // self.documents.schema.documents_together

    def length_of(self, index: int) -> int:
        return sum(map(len, self.places_of(index)))

    def work_of(self, index: int) -> int:
        """About the tokens that are computed: a pair's two documents share what has no label."""
        members, totals = self._members_of(index), self.documents.totals
        counts = (totals[members + 1] - totals[members]).sum(0)
        return int(counts[LABELLED] + (counts[TOKENS] - counts[LABELLED]) // self.documents.schema.documents_together)

    def places_of(self, index: int) -> list[range]:
        """Where each of a row's documents is among the tokens of all."""
        totals = self.documents.totals[:, TOKENS]
        return [range(*totals[member : member + 2].tolist()) for member in self._members_of(index).tolist()]

    def _members_of(self, index: int) -> NDArray[np.int64]:
        index = range(len(self))[index]
        return self.members[self.ends[index - 1] if index else 0 : self.ends[index]]


def collate(rows: Sequence[Row]) -> dict[str, Any]:
    """One or more rows as tensors [rows, longest row], padded on the right. A document field is [documents]."""
    shape = (len(rows), max(map(len, rows)))
    input_ids, position_ids, attention_mask = (np.zeros(shape, dtype=np.int64) for _ in range(3))
    shift_labels = np.full(shape, IGNORE, dtype=np.int64)
    fields = {name: np.zeros(shape, dtype=values.dtype) for name, values in rows[0].token_fields.items()}
    for index, row in enumerate(rows):
        length = len(row)
        input_ids[index, :length] = row.input_ids
        shift_labels[index, :length] = row.shift_labels
        attention_mask[index, :length] = 1
        position_ids[index, :length] = row.position_ids
        # Padding extends the last document, so that nothing takes it for the start of another.
        position_ids[index, length:] = row.position_ids[-1] + 1 + np.arange(shape[1] - length)
        for name, padded in fields.items():
            padded[index, :length] = row.token_fields[name]
    fields |= {name: np.concatenate([row.document_fields[name] for row in rows]) for name in rows[0].document_fields}
    return {
        "input_ids": torch.from_numpy(input_ids),
        "shift_labels": torch.from_numpy(shift_labels),
        "position_ids": torch.from_numpy(position_ids),
        "attention_mask": torch.from_numpy(attention_mask),
        **{name: torch.from_numpy(values) for name, values in fields.items()},
        **({"media": [row.media for row in rows]} if any(row.media for row in rows) else {}),
    }
