"""Cutting a sequence of blocks into stages, with one option for each block. Nothing here knows a model."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

_TIE = 1 + 1e-9
_MOST_WAYS = 1024  # of running a stage; a longer list is thinned evenly


class Option(NamedTuple):
    seconds: float
    kept: float
    """Bytes for each micro-batch in flight."""


class Block(NamedTuple):
    resident: float
    options: tuple[Option, ...]


class Room(NamedTuple):
    """A stage before it has blocks. The embedding and the head count in the first one's and the last one's."""

    free: float
    in_flight: float
    seconds: float = 0.0
    fewest_blocks: int = 1


class Balanced(NamedTuple):
    counts: tuple[int, ...]
    options: tuple[int, ...]
    """For each block, the number of its option."""
    seconds: tuple[float, ...]
    """Of each stage."""


def balance(blocks: Sequence[Block], rooms: Sequence[Room], counts: Sequence[int] | None = None) -> Balanced | None:
    """The fastest slowest stage, then the least time in all, then the most even stages. `None` if nothing fits.

    With `counts`, only the options are chosen.
    """
    runs = _Runs(blocks)
    if counts is None:
        least = sum(min(block.options).seconds for block in blocks) + sum(room.seconds for room in rooms)
        most = sum(max(block.options).seconds for block in blocks) + max(room.seconds for room in rooms)
        limit = _tight_limit(runs, rooms, least / len(rooms), most)
        while (slowest := _cut(runs, rooms, limit, by_slowest=True)) is None:
            if limit >= most:
                return None
            limit *= 1.25
        counts = _cut(runs, rooms, max(_choose(runs, rooms, slowest)[1]) * _TIE, by_slowest=False) or slowest
    options, seconds = _choose(runs, rooms, counts)
    return Balanced(tuple(counts), options, seconds) if math.isfinite(max(seconds)) else None


class _Front(NamedTuple):
    """The ways to run some blocks that no other beats in both: by rising bytes, and so by falling time."""

    kept: np.ndarray
    seconds: np.ndarray
    earlier: np.ndarray
    """For each, which way of the blocks before the last it extends, and with which option."""
    option: np.ndarray
    resident: float
    longer: dict[Block, "_Front"]


class _Runs:
    """Runs of equal blocks share their fronts, wherever they start."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, nothing = blocks, np.zeros(1)
        self._empty = _Front(nothing, nothing, nothing, nothing, 0.0, {})
        self._from: dict[int, list[_Front]] = {}

    def front(self, start: int, end: int) -> _Front:
        fronts = self._from.setdefault(start, [self._empty])
        for block in self.blocks[start + len(fronts) - 1 : end]:
            if block not in fronts[-1].longer:
                fronts[-1].longer[block] = _extended(fronts[-1], block)
            fronts.append(fronts[-1].longer[block])
        return fronts[end - start]

    def best(self, start: int, end: int, room: Room) -> tuple[int, float]:
        """The number of the fastest way that fits, and the stage's time, which is infinite if there is none."""
        front = self.front(start, end)
        way = int(front.kept.searchsorted((room.free - front.resident) / room.in_flight, "right")) - 1
        return way, room.seconds + front.seconds[way] if way >= 0 else math.inf


def _extended(front: _Front, block: Block) -> _Front:
    seconds, kept = (
        np.add.outer(old, new).ravel()
        for old, new in zip((front.seconds, front.kept), np.array(block.options).T, strict=True)
    )
    order = np.lexsort((seconds, kept))
    fastest_before = np.concatenate([[np.inf], np.minimum.accumulate(seconds[order])[:-1]])
    order = order[seconds[order] * _TIE < fastest_before]
    if len(order) > _MOST_WAYS:
        order = order[np.linspace(0, len(order) - 1, _MOST_WAYS).round().astype(int)]
    earlier, option = np.divmod(order, len(block.options))
    return _Front(kept[order], seconds[order], earlier, option, front.resident + block.resident, {})


def _tight_limit(runs: _Runs, rooms: Sequence[Room], low: float, most: float) -> float:
    """For the slowest stage, to within a block or so. Few cuts keep to it, so trying them all is quick."""
    high = low * 1.25
    while _furthest_ends(runs, rooms, high)[-1] < len(runs.blocks):
        if high >= most:
            return high
        low, high = high, high * 1.25
    while high - low > high / len(runs.blocks):
        middle = (low + high) / 2
        low, high = (middle, high) if _furthest_ends(runs, rooms, middle)[-1] < len(runs.blocks) else (low, middle)
    return high * _TIE


def _furthest_ends(runs: _Runs, rooms: Sequence[Room], limit: float) -> list[int]:
    ends, end = [], 0
    for room in rooms:
        start = end
        while end < len(runs.blocks) and runs.best(start, end + 1, room)[1] <= limit:
            end += 1
        ends.append(end)
    return ends


def _nearest_ends(runs: _Runs, rooms: Sequence[Room], limit: float) -> list[int]:
    """A stage that ends before its own leaves the later ones too much."""

    def earliest_start(end: int, room: Room) -> int:
        return bisect_left(range(end), True, key=lambda start: runs.best(start, end, room)[1] <= limit)

    return list(accumulate(reversed(rooms[1:]), earliest_start, initial=len(runs.blocks)))[::-1]


def _cut(runs: _Runs, rooms: Sequence[Room], limit: float, by_slowest: bool) -> tuple[int, ...] | None:
    """The best counts among those with no stage slower than `limit`."""
    total = len(runs.blocks)
    best: dict[int, tuple[tuple[float, float], tuple[int, ...]]] = {0: ((0.0, 0.0), ())}  # by the blocks placed
    if _furthest_ends(runs, rooms, limit)[-1] < total:
        return None
    for room, nearest in zip(rooms, _nearest_ends(runs, rooms, limit), strict=True):
        reached: dict[int, tuple[tuple[float, float], tuple[int, ...]]] = {}
        for start, ((first, squares), counts) in best.items():
            for end in range(max(start + room.fewest_blocks, nearest), total + 1):
                seconds = runs.best(start, end, room)[1]
                if seconds > limit:
                    break
                share = seconds / limit
                score = (max(first, seconds), 0.0) if by_slowest else (first + share, squares + share**2)
                if end not in reached or _is_better(score, reached[end][0]):
                    reached[end] = score, (*counts, end - start)
        best = reached
    return best[total][1] if total in best else None


def _is_better(score: tuple[float, float], other: tuple[float, float]) -> bool:
    return score[0] * _TIE < other[0] or (score[0] <= other[0] * _TIE and score[1] < other[1])


def _choose(runs: _Runs, rooms: Sequence[Room], counts: Sequence[int]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    options, times = [], []
    for room, (start, end) in zip(rooms, pairwise(accumulate(counts, initial=0)), strict=True):
        way, seconds = runs.best(start, end, room)
        chosen = {}
        for index in reversed(range(start, end)):
            front = runs.front(start, index + 1)
            chosen[index], way = int(front.option[way]), int(front.earlier[way])
        # Among equal blocks the earliest keep least, since backward reaches them when most has been freed.
        for block in set(runs.blocks[start:end]):
            alike = [index for index in range(start, end) if runs.blocks[index] == block]
            by_size = sorted(
                (chosen[index] for index in alike), key=[option.kept for option in block.options].__getitem__
            )
            chosen |= dict(zip(alike, by_size, strict=True))
        options += [chosen[index] for index in range(start, end)]
        times.append(float(seconds))
    return tuple(options), tuple(times)
