"""Packing whole documents into rows."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.config import DataConfig
from hyper_parallel.data.batching.rows import Rows
from hyper_parallel.data.documents import LABELLED, TOKENS, DocumentArrays

WINDOW_ROWS = 512
"""Rows' worth of tokens that are packed together. It bounds memory, and leaves about one loose row in this many."""
_FULL_ENOUGH = 0.995
_MOST_CANDIDATES = 256


def windows(documents: DocumentArrays, seq_len: int) -> Iterator[range]:
    """The runs of documents that are packed together."""
    together = documents.schema.documents_together
    totals, start = documents.totals[::together, TOKENS], 0
    while start < len(totals) - 1:
        end = bisect.bisect_left(totals, totals[start] + WINDOW_ROWS * together * seq_len, start, len(totals) - 1)
        yield range(together * start, together * end)
        start = end


def rows_of(documents: DocumentArrays, chosen: NDArray[np.int64], data: DataConfig) -> Rows:
    """The rows that the documents with the indices `chosen` make. Whole pairs fill twice `data.seq_len`."""
    together = documents.schema.documents_together
    sizes = documents.totals[chosen + 1] - documents.totals[chosen]
    lengths = sizes[:, TOKENS].reshape(-1, together).sum(axis=1).tolist()
    rows = pack(lengths, together * data.seq_len) if data.packing else [[index] for index in range(len(lengths))]
    spans = sizes[:, TOKENS].tolist() if together > 1 else [sum(lengths[index] for index in row) for row in rows]
    return Rows(
        documents,
        members=chosen.reshape(-1, together)[[index for row in rows for index in row]].reshape(-1),
        ends=together * np.array(list(accumulate(map(len, rows))), dtype=np.int64),
        tokens=sum(lengths),
        labelled_tokens=int(sizes[:, LABELLED].sum()),
        longest=max(spans, default=0),
    )


def pack(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Group the indices of `lengths`, each at most `seq_len`, into few rows.

    Rows, and the documents in a row, come back in the order of their indices.
    """
    rows = _best_fit(lengths, seq_len)
    if sum(lengths) < _FULL_ENOUGH * (len(rows) - 1) * seq_len:
        rows = min(rows, _closest_sums(lengths, seq_len), key=len)
    return sorted(sorted(row) for row in rows)


def _best_fit(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Longest first, each into the tightest gap. It relies on short documents to close the gaps."""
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
    return rows


def _closest_sums(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """A row at a time: one document, and the others whose sum comes closest to filling it."""
    rows, left = [], dict.fromkeys(range(len(lengths)))
    # Those that need a row of their own choose first. The rest stay unsorted, so that what is left stays varied.
    for first in sorted(left, key=lambda index: -lengths[index] if 2 * lengths[index] > seq_len else 0):
        if first not in left:
            continue
        del left[first]
        free = seq_len - lengths[first]
        candidates = list(islice((each for each in left if lengths[each] <= free), _MOST_CANDIDATES))
        sums = [1]  # bit n of sums[k] is set if some of the first k candidates add up to n
        for each in candidates:
            sums.append((sums[-1] | sums[-1] << lengths[each]) & ((2 << free) - 1))
            if sums[-1] >> free:
                break
        row, wanted = [first], sums.pop().bit_length() - 1
        for each, without_it in reversed(list(zip(candidates, sums, strict=False))):
            if not without_it >> wanted & 1:
                row.append(each)
                wanted -= lengths[each]
                del left[each]
        rows.append(row)
    return rows
