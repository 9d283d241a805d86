"""Reading and collating the next step's rows while this step computes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from hyper_parallel.data.batching.rows import Row
from hyper_parallel.data.batching.steps import Position, Steps
from hyper_parallel.threads import in_background

MicroBatches = list[Mapping[str, Tensor]]


class Prepared(NamedTuple):
    micro_batches: MicroBatches
    epoch: int
    position: Position
    """Where the step after this one starts."""


class Ahead:
    def __init__(self, steps: Steps, collate: Callable[[Sequence[Row]], MicroBatches]) -> None:
        self._steps, self._collate = steps, collate
        self._next: Future[Prepared] | None = None
        self.position = steps.position
        """Where the step starts that `take` gives next."""

    def take(self, is_last: bool) -> Prepared:
        """A fault in the data is raised at the step that needs that data."""
        prepared = (self._next or self._start()).result()
        self._next, self.position = None if is_last else self._start(), prepared.position
        return prepared

    def notes(self) -> list[str]:
        if self._next is not None:
            self._next.exception()  # waits, since the steps are not to be read from two threads
        return self._steps.notes()

    def _start(self) -> Future[Prepared]:
        def prepare() -> Prepared:
            rows, epoch = next(self._steps)
            return Prepared(self._collate(rows), epoch, self._steps.position)

        return in_background(prepare, "data")
