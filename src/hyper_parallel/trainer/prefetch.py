"""Reading and collating the next step's rows, and decoding its images, while this step computes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn

from hyper_parallel.batch import Batch
from hyper_parallel.data.batching.rows import Row
from hyper_parallel.data.batching.steps import Position, Steps
from hyper_parallel.distributed.step.parts import own_media
from hyper_parallel.objectives import Objective
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background

MicroBatches = list[Mapping[str, Tensor]]

_DECODING_THREADS = 4  # for a card. On CPU ranks they would only take cores from the step.
_LAYOUT = {"input_ids", "shift_labels", "attention_mask", "position_ids", "media"}


class Prepared(NamedTuple):
    micro_batches: MicroBatches
    epoch: int
    position: Position
    """Where the step after this one starts."""


def decoded(model: nn.Module, objective: Objective, micro_batches: MicroBatches) -> MicroBatches:
    """Now with the pixels of those images that this rank will encode."""
    batches = (
        Batch.parse({key: each[key] for key in each.keys() & _LAYOUT}) for each in micro_batches if "media" in each
    )
    if wanted := [media for batch in batches for media in own_media(model, batch, objective.records)]:
        with ThreadPoolExecutor(_DECODING_THREADS if get_platform().is_accelerator else 1, "images") as pool:
            list(pool.map(attrgetter("inputs"), wanted))
    return micro_batches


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
