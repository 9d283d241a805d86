"""The store through which the ranks find each other."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from hyper_parallel.errors import RunError
from hyper_parallel.host import raise_open_files_limit
from hyper_parallel.launch.hangs import name_ranks
from hyper_parallel.platform import get_platform

_POLL_S = 0.02
_STORE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")

_launch_time: float | None = None


def rendezvous(timeout_s: float, store_file: Path | None) -> dist.Store:
    """Once all ranks have come, a store with nothing in it from before a restart. A `store_file` needs no port."""
    global _launch_time
    rank, size = get_platform().get_rank(), get_platform().get_world_size()
    with _shared_store(timeout_s, store_file) as shared:
        _launch_time = float(shared.compare_set("launch time", "", repr(time.time())))
        return dist.PrefixStore(_join_attempt(shared, rank) if rank else _open_attempt(shared, size, timeout_s), shared)


class HostInWorld(NamedTuple):
    """Where the ranks that one launcher starts belong among those of several."""

    first_rank: int
    variables: dict[str, str]
    """For each of its ranks, in place of what an agent sets that knows only this host."""


@contextmanager
def rendezvous_of_launchers(nproc: int, timeout_s: float) -> Iterator[HostInWorld]:
    """For one launcher on each host, with torchrun's variables as if it were a rank. The first keeps the store open."""
    host, hosts = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with _shared_store(timeout_s, None) as shared:
        shared.set(f"ranks of host/{host}", str(nproc))
        counts = list(map(int, shared.multi_get([f"ranks of host/{each}" for each in range(hosts)])))
        variables = {"WORLD_SIZE": str(sum(counts)), "GROUP_RANK": str(host), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        yield HostInWorld(sum(counts[:host]), variables | {name: os.environ[name] for name in _STORE_VARIABLES})


@contextmanager
def _shared_store(timeout_s: float, file: Path | None) -> Iterator[dist.Store]:
    raise_open_files_limit()  # its server takes two connections from each rank
    timeout = timedelta(seconds=timeout_s)
    try:
        store = dist.FileStore(str(file)) if file else next(dist.rendezvous("env://", timeout=timeout))[0]
        store.set_timeout(timeout)
        yield dist.PrefixStore("hyper-parallel", store)
    except dist.DistError as error:
        raise RunError(
            f"The ranks could not meet within parallel.timeout_s={timeout_s:g}: {str(error).splitlines()[0]} "
            "Check that all of them started, and can reach MASTER_ADDR."
        ) from None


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
