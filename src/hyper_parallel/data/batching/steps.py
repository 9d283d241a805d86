"""The steps of a run, as the training loop sees them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from hyper_parallel.data.batching.dealing import dealt
from hyper_parallel.data.batching.order import Concatenation, Mix
from hyper_parallel.data.batching.rows import Row, Rows

Position = dict[str, Any]
"""A little JSON. It counts rows, so it holds for any number of ranks and any global batch."""


class Step(NamedTuple):
    rows: list[Row]
    """This data rank's rows. There may be none."""
    epoch: int
    """From 1."""


class Steps(Iterator[Step], Protocol):
    """An endless iterator. An epoch's last step takes what is left."""

    @property
    def position(self) -> Position:
        """Where the next step starts."""

    def steps_left(self, epochs: int) -> int | None:
        """The steps from here to the end of this many epochs. None for a stream, whose length is unknown."""

    def notes(self) -> list[str]:
        """What the user should know about the steps so far, such as how often a source was repeated."""


class CachedSteps(Iterator[Step]):
    def __init__(
        self,
        sources: Mapping[str, Rows],
        order: Concatenation | Mix,
        global_batch: int,
        own: slice,
        position: Position | None,
    ) -> None:
        self._names, self._sources = list(sources), list(sources.values())
        self._order, self._global_batch, self._own = order, global_batch, own
        self._epoch: int = position["epoch"] if position else 0
        self._row: int = position["row"] if position else 0

    def __next__(self) -> Step:
        places = range(self._row, min(self._row + self._global_batch, len(self._order)))
        if self._sources[0].documents.schema.records == "text":
            found = [self._order.locate(self._epoch, place) for place in places[self._own]]
        else:  # even packed, whole records leave rows unequal
            found = [self._order.locate(self._epoch, place) for place in places]
            found = [found[n] for n in dealt([self._sources[source].work_of(row) for source, row in found], self._own)]
        step = Step([self._sources[source][row] for source, row in found], self._epoch + 1)
        self._epoch, self._row = (self._epoch, places.stop) if places.stop < len(self._order) else (self._epoch + 1, 0)
        return step

    @property
    def position(self) -> Position:
        return {"epoch": self._epoch, "row": self._row}

    def steps_left(self, epochs: int) -> int:
        if self._epoch >= epochs:
            return 0
        in_this_epoch, in_each = (len(range(first, len(self._order), self._global_batch)) for first in (self._row, 0))
        return in_this_epoch + (epochs - self._epoch - 1) * in_each

    def notes(self) -> list[str]:
        if not isinstance(self._order, Mix):
            return []
        taken = self._order.taken(self._epoch, self._row)
        return [
            f"{name} was read {count / len(rows):,.2f} times."
            for name, rows, count in zip(self._names, self._sources, taken, strict=True)
        ]
