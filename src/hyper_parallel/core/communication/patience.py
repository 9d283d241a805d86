"""Work that takes as long as it takes, such as a disk's. Only a rank that is dead or frozen meets a timeout."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from hyper_parallel.core.communication.agreement import broadcast_json, gather_json
from hyper_parallel.core.communication.collectives import all_ranks, reduce_over
from hyper_parallel.errors import HyperParallelError, error_named
from hyper_parallel.threads import in_background

Result = TypeVar("Result")

_SECONDS_BETWEEN_CALLS = 0.2


def outside_timeout(
    work: Callable[[], Result], group: ProcessGroup | None = None, on_answer: Callable[[], object] = lambda: None
) -> Result:
    """Call on every rank. It returns when `work`, which must not communicate, is done on all, or raises on all.

    The work runs in a thread while the ranks keep calling each other.

    Args:
        group: Another group of all ranks than the world, for a caller that is not the main thread.
        on_answer: Called whenever all ranks have shown that they are alive.
    """
    outcome, groups = in_background(work), (group,) if group else all_ranks()
    while True:  # at the pace of the ranks that are busy
        is_done = bool(wait([outcome], _SECONDS_BETWEEN_CALLS).done)
        error = outcome.exception() if is_done else None
        state = torch.tensor([int(not is_done), int(error is not None)], device="cpu")
        is_any_busy, has_any_failed = reduce_over(state, groups, dist.ReduceOp.MAX).tolist()
        on_answer()
        if has_any_failed:
            message = str(error) if isinstance(error, HyperParallelError) else f"Rank {dist.get_rank()}: {error!r}"
            failures = gather_json(error and [type(error).__name__, message], group or dist.group.WORLD)
            raise error or error_named(*next(filter(None, failures)))
        if not is_any_busy:
            return outcome.result()


def on_first_rank_outside_timeout(work: Callable[[], Result]) -> Result:
    """Call on every rank. Each gets what `work` returns, as JSON, or raises."""
    world = dist.group.WORLD
    return broadcast_json(outside_timeout(lambda: None if world and world.rank() else work()), world)
