"""The store through which the ranks find each other."""

import time
import uuid
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from hyper_parallel.errors import RunError
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.hangs import name_ranks

_POLL_S = 0.02

_launch_time: float | None = None


def meet(timeout_s: float, meeting_file: Path | None) -> dist.Store:
    """Join the world, and return a store with nothing in it from before a restart. A `meeting_file` needs no port."""
    global _launch_time
    platform, timeout = get_platform(), timedelta(seconds=timeout_s)
    try:
        shared = (
            dist.FileStore(str(meeting_file)) if meeting_file else next(dist.rendezvous("env://", timeout=timeout))[0]
        )
        shared.set_timeout(timeout)
        shared = dist.PrefixStore("hyper-parallel", shared)
        _launch_time = float(shared.compare_set("launch time", "", repr(time.time())))
        rank = platform.get_rank()
        attempt = _join_attempt(shared, rank) if rank else _open_attempt(shared, platform.get_world_size(), timeout_s)
        store = dist.PrefixStore(attempt, shared)
        platform.join_world(timeout_s, store)
    except dist.DistError as error:
        raise RunError(
            f"The ranks could not meet within parallel.timeout_s={timeout_s:g}: {str(error).splitlines()[0]} "
            "Check that all of them started, and can reach MASTER_ADDR."
        ) from None
    return store


def launch_time() -> float:
    """When the ranks first met, also if torchrun has restarted them since. Without a launcher, it is now."""
    return _launch_time or time.time()


# torchrun keeps its store over restarts, and its agents count them differently. So the first rank names each attempt,
# and tells the others through tickets, which no earlier process can have drawn.


def _open_attempt(shared: dist.Store, size: int, timeout_s: float) -> str:
    attempt, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout_s
    arrivals = {rank: f"{attempt}/arrived/{rank}" for rank in range(1, size)}
    while arrivals and not shared.check(list(arrivals.values())):
        if time.monotonic() > deadline:
            late = name_ranks([rank for rank, key in arrivals.items() if not shared.check([key])])
            raise RunError(f"{late} did not arrive within parallel.timeout_s={timeout_s:g}.")
        drawn = shared.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            shared.set(f"ticket/{ticket}", attempt)
        answered = drawn
        time.sleep(_POLL_S)
    return attempt


def _join_attempt(shared: dist.Store, rank: int) -> str:
    attempt = shared.get(f"ticket/{shared.add('tickets', 1)}").decode()
    shared.set(f"{attempt}/arrived/{rank}", "yes")
    return attempt
