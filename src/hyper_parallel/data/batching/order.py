"""The order of rows: a pure function of seed, epoch and row index, so every layout sees the same steps."""

import bisect
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Permutation:
    """A shuffle of `range(size)` that is computed one index at a time, and is the same on every machine.

    A Feistel network permutes the next power of four, and is applied again until its result is in range.
    """

    size: int
    key: str

    def __call__(self, index: int) -> int:
        half_bits = ((self.size - 1).bit_length() + 1) // 2
        mask = (1 << half_bits) - 1
        while True:
            left, right = index >> half_bits, index & mask
            for round_number in range(_FEISTEL_ROUNDS):
                noise = hashlib.blake2b(f"{self.key} {round_number} {right}".encode(), digest_size=8).digest()
                left, right = right, left ^ (int.from_bytes(noise) & mask)
            index = left << half_bits | right
            if index < self.size:
                return index


def order_of(size: int, shuffle: bool, key: str) -> list[int]:
    return list(map(Permutation(size, key), range(size))) if shuffle else list(range(size))


class Concatenation:
    """An epoch holds each row of each source once."""

    def __init__(self, rows: Sequence[int], shuffle: bool, seed: int) -> None:
        self._starts, self._shuffle, self._seed = [0, *accumulate(rows)], shuffle, seed

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, epoch: int, place: int) -> tuple[int, int]:
        """The source, and the row in it. Everything counts from 0."""
        index = Permutation(len(self), f"seed {self._seed} epoch {epoch}")(place) if self._shuffle else place
        source = bisect.bisect_right(self._starts, index) - 1
        return source, index - self._starts[source]


class Mix:
    """Sources take turns evenly, in proportion to `shares` of the rows. An epoch ends when the last has been read.

    The others start again as they run out, each time in a new order, and go on in the next epoch where they were.
    """

    def __init__(self, rows: Sequence[int], shares: Sequence[float], shuffle: bool, seed: int) -> None:
        self._rows, self._shuffle, self._seed = rows, shuffle, seed
        scale = max(count / share for count, share in zip(rows, shares, strict=True))
        self.quotas = [max(count, round(scale * share)) for count, share in zip(rows, shares, strict=True)]
        """Each source's rows in an epoch."""

    def __len__(self) -> int:
        return sum(self.quotas)

    def locate(self, epoch: int, place: int) -> tuple[int, int]:
        before, after = self.taken(epoch, place), self.taken(epoch, place + 1)
        source = next(source for source, count in enumerate(before) if after[source] > count)
        repeat, index = divmod(before[source], self._rows[source])
        shuffled = Permutation(self._rows[source], f"seed {self._seed} source {source} pass {repeat}")
        return source, shuffled(index) if self._shuffle else index

    def taken(self, epoch: int, place: int) -> list[int]:
        """The rows that each source has given before this place. Each spreads over the places that are still free."""
        counts, free = [], len(self)
        for quota in self.quotas:
            count = (place * quota + free // 2) // free
            counts.append(epoch * quota + count)
            place, free = place - count, free - quota
        return counts
