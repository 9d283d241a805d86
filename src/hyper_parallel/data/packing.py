"""Packing whole documents into rows."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.config import DataConfig
from hyper_parallel.data.documents import LABELLED, TOKENS, Documents
from hyper_parallel.data.rows import Rows

WINDOW_ROWS = 512
"""Rows' worth of tokens that are packed together. It bounds memory, and leaves about one loose row in this many."""


def windows(documents: Documents, seq_len: int) -> Iterator[range]:
    """The runs of documents that are packed together."""
    totals, start = documents.totals[:, TOKENS], 0
    while start < len(documents):
        end = bisect.bisect_left(totals, totals[start] + WINDOW_ROWS * seq_len, start, len(documents))
        yield range(start, end)
        start = end


def rows_of(documents: Documents, chosen: NDArray[np.int64], data: DataConfig) -> Rows:
    """The rows that the documents with the indices `chosen` make."""
    sizes = documents.totals[chosen + 1] - documents.totals[chosen]
    lengths = sizes[:, TOKENS].tolist()
    rows = pack(lengths, data.seq_len) if data.packing else [[index] for index in range(len(lengths))]
    return Rows(
        documents,
        members=chosen[[index for row in rows for index in row]],
        ends=np.array(list(accumulate(map(len, rows))), dtype=np.int64),
        tokens=sum(lengths),
        labelled_tokens=int(sizes[:, LABELLED].sum()),
        longest=max((sum(lengths[index] for index in row) for row in rows), default=0),
    )


def pack(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Group the indices of `lengths`, each at most `seq_len`, into rows by best fit, longest first.

    Rows, and the documents in a row, come back in the order of their indices.
    """
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for document in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect.bisect_left(gaps, (lengths[document], 0))
        if tightest < len(gaps):
            free, row = gaps.pop(tightest)
        else:
            free, row = seq_len, len(rows)
            rows.append([])
        rows[row].append(document)
        if free > lengths[document]:
            bisect.insort(gaps, (free - lengths[document], row))
    return sorted(sorted(row) for row in rows)
