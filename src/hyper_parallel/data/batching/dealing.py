"""Dealing rows of unequal lengths to the data ranks, which wait for each other."""

from collections.abc import Sequence


def dealt(work: Sequence[int], own: slice) -> list[int]:
    """Which rows are this rank's, where `own` would take every n-th.

    Rows that run at the same time are alike, and the longest of each round goes to the rank that has least so far.
    """
    if (ranks := own.step or 1) == 1:
        return list(range(len(work)))
    longest_first = sorted(range(len(work)), key=lambda row: -work[row])
    loads, taken = [0] * ranks, []
    for start in range(0, len(work), ranks):
        least_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, row in zip(least_first, longest_first[start : start + ranks], strict=False):
            loads[rank] += work[row]
            taken += [row] * (rank == own.start)
    return taken
