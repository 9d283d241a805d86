"""Settings of a whole process that trains on the CPU. The command makes them; the library never does by itself."""

import ctypes
import os
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_cpu_rank() -> None:
    """For a rank whose launcher has set `LOCAL_RANK` and `LOCAL_WORLD_SIZE`, or that is alone."""
    take_own_cores(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    keep_freed_memory()


def take_own_cores(rank: int, ranks: int) -> None:
    """Pin this process's threads to an equal share of the cores that it may use, with a thread for each core.

    It does nothing where ranks outnumber the cores, where a scheduler has bound the ranks already, or where
    `OMP_NUM_THREADS` asks for another number: then others may be meant to use the rest.
    """
    if ranks == 1 or not hasattr(os, "sched_setaffinity") or os.environ.get("SLURM_CPU_BIND_TYPE", "none") != "none":
        return
    own = share_of(physical_cores(), rank, ranks)
    if not own or os.environ.get("OMP_NUM_THREADS", str(len(own))) != str(len(own)):
        return
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(int(thread.name), set(chain(*own)))
    torch.set_num_threads(len(own))


def physical_cores() -> list[list[int]]:
    """The hardware threads of each core that this process may use, socket by socket."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(allowed):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            place = tuple(int((folder / name).read_text()) for name in ("physical_package_id", "die_id", "core_id"))
        except (OSError, ValueError):
            place = (0, 0, cpu)
        cores.setdefault(place, []).append(cpu)
    return [cores[place] for place in sorted(cores)]


def share_of(cores: list[list[int]], rank: int, ranks: int) -> list[list[int]]:
    each = len(cores) // ranks
    return cores[rank * each : (rank + 1) * each]


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, and every step would fault them in again page by page."""
    with suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
