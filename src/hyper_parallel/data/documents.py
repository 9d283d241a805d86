"""Runs of tokens that attend to each other: a record, or a piece of one that was split."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.batch import IGNORE, Media
from hyper_parallel.data.reading.chunks import Cursor
from hyper_parallel.data.schema import NO_FIELDS, FieldSchema

TOKENS, LABELS, LABELLED, RECORDS = range(4)
"""The columns of `DocumentArrays.totals`."""


class Stretch(NamedTuple):
    """Where a document has an image or a video."""

    start: int
    length: int
    whole: tuple[int, int]
    """With the tokens that open and close it, counted from `start`. No cut goes between these."""
    key: str
    item: Any
    """All that the processor needs to make its `Media`."""


class Document(NamedTuple):
    tokens: NDArray[np.int32]
    labels: NDArray[np.int32] | None
    """Aligned with `tokens`, not yet shifted. None if they are the tokens, which halves the size of plain text."""
    fields: Mapping[str, NDArray[Any]] = {}
    media: Sequence[Stretch] = ()

    def cut_before(self, place: int) -> int:
        """The last place up to this one that is not inside an image."""
        for start, _, (first, end), *_ in reversed(self.media):
            if start + first < place < start + end:
                place = start + first
        return place

    def part(self, start: int, end: int) -> "Document":
        media = [each._replace(start=each.start - start) for each in self.media if start <= each.start < end]
        fields = {name: values[start:end] if values.ndim else values for name, values in self.fields.items()}
        return Document(self.tokens[start:end], None if self.labels is None else self.labels[start:end], fields, media)

    @property
    def labelled_tokens(self) -> int:
        # Nothing comes before the first token to predict it.
        return len(self.tokens) - 1 if self.labels is None else int(np.count_nonzero(self.labels[1:] != IGNORE))


class MediaArrays(NamedTuple):
    """The stretches of many documents."""

    text: NDArray[np.uint8]
    """A line of JSON for each document that has any."""
    ends: NDArray[np.int64]
    """Entry n counts the `text` of the first n documents."""
    checksums: NDArray[np.uint32]
    """Of each document's pixels. Unlike the `text`, they stay the same when files move."""

    @classmethod
    def of(cls, documents: Sequence[Document]) -> Self:
        lines = [f"{json.dumps(each.media, separators=(',', ':'))}\n" if each.media else "" for each in documents]
        checksums = [zlib.crc32(" ".join(stretch.key for stretch in each.media).encode()) for each in documents]
        ends = np.cumsum([0, *map(len, lines)], dtype=np.int64)
        return cls(np.frombuffer("".join(lines).encode(), np.uint8), ends, np.array(checksums, dtype=np.uint32))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        text, checksums = np.concatenate([each.text for each in parts]), np.concatenate([p.checksums for p in parts])
        return cls(text, np.concatenate([[0], *(np.diff(each.ends) for each in parts)]).cumsum(), checksums)

    def of_document(self, index: int) -> list[Stretch]:
        line = self.text[self.ends[index] : self.ends[index + 1]].tobytes()
        return [Stretch(*each) for each in json.loads(line)] if line else []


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
    media: MediaArrays | None = field(default=None, kw_only=True)
    """In a run with images."""
    media_of: Callable[[Any], Media] | None = field(default=None, kw_only=True)
    """From a stretch's item. Rows need it, but it cannot travel between processes."""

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
            MediaArrays.of(documents) if schema.has_media else None,
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        sizes = np.concatenate([np.diff(part.totals, axis=0) for part in parts])
        tokens, labels = [part.tokens for part in parts], [part.labels for part in parts]
        media = MediaArrays.joined([part.media for part in parts if part.media]) if parts[0].media else None
        return cls._from_parts(tokens, labels, sizes, [part.fields for part in parts], parts[0].schema, media)

    @classmethod
    def _from_parts(
        cls,
        tokens: list[NDArray],
        labels: list[NDArray],
        sizes: NDArray[np.int64],
        fields: list[NDArray],
        schema: FieldSchema,
        media: MediaArrays | None,
    ) -> Self:
        nothing = np.empty(0, dtype=np.int32)
        totals = np.concatenate([np.zeros((1, 4), dtype=np.int64), sizes.cumsum(axis=0)])
        packed = np.concatenate([nothing, *fields], dtype=np.int64)
        flat = (np.concatenate([nothing, *each]) for each in (tokens, labels))
        return cls(next(flat), next(flat), totals, fields=packed, schema=schema, media=media)

    def __len__(self) -> int:
        return len(self.totals) - 1

    def __getitem__(self, index: int) -> Document:
        before, after = self.totals[index : index + 2].tolist()
        labels = self.labels[before[LABELS] : after[LABELS]]
        fields = self.schema.unpack(self.fields[slice(*self._field_range(index))]) if len(self.fields) else {}
        media = self.media.of_document(index) if self.media else ()
        return Document(self.tokens[before[TOKENS] : after[TOKENS]], labels if len(labels) else None, fields, media)

    def _field_range(self, index: int) -> list[int]:
        return [self.schema.size(count, int(self.totals[count, TOKENS])) for count in (index, index + 1)]

    @property
    def labelled_tokens(self) -> int:
        return int(self.totals[-1, LABELLED])

    @property
    def records(self) -> int:
        return int(self.totals[-1, RECORDS])


class Labelled(NamedTuple):
    """What a chunk of records gave."""

    documents: DocumentArrays
    counts: Counter[str]
    end: Cursor | None
