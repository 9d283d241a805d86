"""Packing whole documents into rows."""

import bisect
from collections.abc import Sequence

WINDOW_ROWS = 512
"""Rows' worth of tokens that are packed together. It bounds memory, and leaves about one loose row in this many."""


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
        bisect.insort(gaps, (free - lengths[document], row))
    return sorted(sorted(row) for row in rows)
