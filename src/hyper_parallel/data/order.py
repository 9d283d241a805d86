"""The order of rows: a pure function of seed, epoch and row index, so every layout sees the same steps."""

import hashlib
from dataclasses import dataclass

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


@dataclass(frozen=True, kw_only=True)
class StepOrder:
    """Which rows each step trains on. Steps and epochs count from 0."""

    rows: int
    global_batch: int
    shuffle: bool
    seed: int

    def __post_init__(self) -> None:
        if self.rows < 1 or self.global_batch < 1:
            raise ValueError(f"rows={self.rows} and global_batch={self.global_batch} must both be at least 1.")

    @property
    def steps_per_epoch(self) -> int:
        return (self.rows + self.global_batch - 1) // self.global_batch

    def epoch_of(self, step: int) -> int:
        return step // self.steps_per_epoch

    def rows_of(self, step: int) -> list[int]:
        """The indices of the step's rows. An epoch's last step takes what is left."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = step_in_epoch * self.global_batch
        places = range(first, min(first + self.global_batch, self.rows))
        if not self.shuffle:
            return list(places)
        shuffled = Permutation(self.rows, key=f"seed {self.seed} epoch {epoch}")
        return [shuffled(place) for place in places]


class RowOrder:
    def __init__(self, rows: int, shuffle: bool, seed: int) -> None:
        self._rows, self._shuffle, self._seed = rows, shuffle, seed

    def __len__(self) -> int:
        return self._rows

    def locate(self, epoch: int, place: int) -> tuple[int, int]:
        return 0, Permutation(self._rows, key=f"seed {self._seed} epoch {epoch}")(place) if self._shuffle else place
