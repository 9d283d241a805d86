"""Runs of tokens that attend to each other: a record, or a piece of one that was split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.batch import IGNORE
from hyper_parallel.data.schema import NO_FIELDS, FieldSchema

TOKENS, LABELS, LABELLED, RECORDS = range(4)
"""The columns of `DocumentArrays.totals`."""


class Document(NamedTuple):
    tokens: NDArray[np.int32]
    labels: NDArray[np.int32] | None
    """Aligned with `tokens`, not yet shifted. None if they are the tokens, which halves the size of plain text."""
    fields: Mapping[str, NDArray[Any]] = {}

    def part(self, start: int, end: int) -> "Document":
        fields = {name: values[start:end] if values.ndim else values for name, values in self.fields.items()}
        return Document(self.tokens[start:end], None if self.labels is None else self.labels[start:end], fields)

    @property
    def labelled_tokens(self) -> int:
        # Nothing comes before the first token to predict it.
        return len(self.tokens) - 1 if self.labels is None else int(np.count_nonzero(self.labels[1:] != IGNORE))


@dataclass(frozen=True, eq=False)
class DocumentArrays:
    """Many documents in a few flat arrays, which may be mapped from files."""

    tokens: NDArray[np.int32]
    labels: NDArray[np.int32]
    totals: NDArray[np.int64]
    """Entry n counts the tokens, labels, labelled tokens and records of the first n documents."""
    fields: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, dtype=np.int64), kw_only=True)
    """As `schema` packs them."""
    schema: FieldSchema = field(default=NO_FIELDS, kw_only=True)

    @classmethod
    def of(cls, records: Sequence[Sequence[Document]], schema: FieldSchema = NO_FIELDS) -> Self:
        documents = [document for record in records for document in record]
        sizes = [
            (len(each.tokens), 0 if each.labels is None else len(each.labels), each.labelled_tokens, piece == 0)
            for record in records
            for piece, each in enumerate(record)
        ]
        return cls._from_parts(
            [document.tokens for document in documents],
            [document.labels for document in documents if document.labels is not None],
            np.array(sizes, dtype=np.int64).reshape(-1, 4),
            [schema.pack(document.fields) for document in documents if document.fields],
            schema,
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        sizes = np.concatenate([np.diff(part.totals, axis=0) for part in parts])
        tokens, labels = [part.tokens for part in parts], [part.labels for part in parts]
        return cls._from_parts(tokens, labels, sizes, [part.fields for part in parts], parts[0].schema)

    @classmethod
    def _from_parts(
        cls,
        tokens: list[NDArray],
        labels: list[NDArray],
        sizes: NDArray[np.int64],
        fields: list[NDArray],
        schema: FieldSchema,
    ) -> Self:
        nothing = np.empty(0, dtype=np.int32)
        totals = np.concatenate([np.zeros((1, 4), dtype=np.int64), sizes.cumsum(axis=0)])
        packed = np.concatenate([nothing, *fields], dtype=np.int64)
        return cls(
            np.concatenate([nothing, *tokens]), np.concatenate([nothing, *labels]), totals, fields=packed, schema=schema
        )

    def __len__(self) -> int:
        return len(self.totals) - 1

    def __getitem__(self, index: int) -> Document:
        before, after = self.totals[index : index + 2].tolist()
        labels = self.labels[before[LABELS] : after[LABELS]]
        fields = self.schema.unpack(self.fields[slice(*self._field_range(index))]) if len(self.fields) else {}
        return Document(self.tokens[before[TOKENS] : after[TOKENS]], labels if len(labels) else None, fields)

    def _field_range(self, index: int) -> list[int]:
        return [self.schema.size(count, int(self.totals[count, TOKENS])) for count in (index, index + 1)]

    @property
    def labelled_tokens(self) -> int:
        return int(self.totals[-1, LABELLED])

    @property
    def records(self) -> int:
        return int(self.totals[-1, RECORDS])
