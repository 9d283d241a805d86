"""Rows of tokens: on disk, in memory and in a batch.

A *document* is a run of tokens that attend to each other: a record, or a piece of one that was split.
A *row* is one or more documents, and at most `seq_len` tokens.
"""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from hyper_parallel.models.batch import IGNORE

# Each is a flat file. A document ends at an index into the tokens, and a row at an index into the documents.
_COLUMNS = {"input_ids": "<i4", "shift_labels": "<i4", "document_ends": "<i8", "row_ends": "<i8"}


@dataclass(frozen=True, eq=False)
class Document:
    input_ids: NDArray[np.integer]
    labels: NDArray[np.integer]
    """Aligned with `input_ids`, not yet shifted."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, part: slice) -> "Document":
        return Document(self.input_ids[part], self.labels[part])

    @property
    def labelled_tokens(self) -> int:
        # Nothing comes before the first token to predict it.
        return int(np.count_nonzero(self.labels[1:] != IGNORE))


@dataclass(frozen=True, eq=False)
class Row:
    input_ids: NDArray[np.int64]
    shift_labels: NDArray[np.int64]
    """What each token should predict; `IGNORE` at each document's last token."""
    position_ids: NDArray[np.int64]
    """They restart at 0 for each document."""

    def __len__(self) -> int:
        return len(self.input_ids)


class Rows:
    """The memory-mapped rows that a `RowWriter` left in a folder."""

    def __init__(self, folder: Path) -> None:
        self._input_ids, self._shift_labels, self._document_ends, self._row_ends = (
            np.memmap(folder / name, dtype=dtype, mode="r") for name, dtype in _COLUMNS.items()
        )
        self.tokens = len(self._input_ids)
        counts = json.loads((folder / "counts.json").read_text())
        self.labelled_tokens: int = counts["labelled_tokens"]
        self.longest: int = counts["longest"]

    def __len__(self) -> int:
        return len(self._row_ends) - 1

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        first_document, last_document = self._row_ends[index : index + 2]
        bounds = self._document_ends[first_document : last_document + 1]
        tokens = slice(bounds[0], bounds[-1])
        return Row(
            input_ids=np.array(self._input_ids[tokens], dtype=np.int64),
            shift_labels=np.array(self._shift_labels[tokens], dtype=np.int64),
            position_ids=np.concatenate([np.arange(length, dtype=np.int64) for length in np.diff(bounds)]),
        )


class RowWriter:
    """Appends rows to a new folder. This is the one place where labels are shifted."""

    def __init__(self, folder: Path, open_files: ExitStack) -> None:
        folder.mkdir()
        self._folder = folder
        self._files = {name: open_files.enter_context((folder / name).open("wb")) for name in _COLUMNS}
        self._tokens = self._documents = self._longest = self.labelled_tokens = 0
        self._append("document_ends", 0)
        self._append("row_ends", 0)

    def write(self, row: Sequence[Document]) -> None:
        for document in row:
            self._tokens += len(document)
            self.labelled_tokens += document.labelled_tokens
            self._append("input_ids", document.input_ids)
            self._append("shift_labels", np.append(document.labels[1:], IGNORE))
            self._append("document_ends", self._tokens)
        self._documents += len(row)
        self._longest = max(self._longest, sum(map(len, row)))
        self._append("row_ends", self._documents)

    def finish(self) -> None:
        counts = {"labelled_tokens": self.labelled_tokens, "longest": self._longest}
        (self._folder / "counts.json").write_text(json.dumps(counts))
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _append(self, column: str, values: NDArray[np.integer] | int) -> None:
        self._files[column].write(np.asarray(values, dtype=_COLUMNS[column]).tobytes())


def collate(rows: Sequence[Row]) -> dict[str, torch.Tensor]:
    """One or more rows as int64 tensors of shape [rows, longest row], padded on the right."""
    shape = (len(rows), max(map(len, rows)))
    input_ids, position_ids, attention_mask = (np.zeros(shape, dtype=np.int64) for _ in range(3))
    shift_labels = np.full(shape, IGNORE, dtype=np.int64)
    for index, row in enumerate(rows):
        length = len(row)
        input_ids[index, :length] = row.input_ids
        shift_labels[index, :length] = row.shift_labels
        attention_mask[index, :length] = 1
        position_ids[index, :length] = row.position_ids
        # Padding extends the last document, so that nothing takes it for the start of another.
        position_ids[index, length:] = row.position_ids[-1] + 1 + np.arange(shape[1] - length)
    return {
        "input_ids": torch.from_numpy(input_ids),
        "shift_labels": torch.from_numpy(shift_labels),
        "position_ids": torch.from_numpy(position_ids),
        "attention_mask": torch.from_numpy(attention_mask),
    }
