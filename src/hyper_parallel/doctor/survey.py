"""What the checks share: which ranks are on which host, and what has been measured."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from hyper_parallel.auto_parallel.device import Device
from hyper_parallel.auto_parallel.local_device import describe_local
from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.platform import get_platform
from hyper_parallel.verify import machine

_REPEATS = 5


class Survey:
    """Make it on every rank."""

    def __init__(self) -> None:
        own = [machine.host_name(), os.environ.get("GROUP_RANK")]  # containers may all have one name
        ranks = defaultdict(list)
        for rank, (name, agent) in enumerate(gather_json(own, dist.group.WORLD)):
            ranks[name, agent].append(rank)
        self.hosts: list[list[int]] = list(ranks.values())
        self.ranks_here = len(ranks[own[0], own[1]])
        self.measured: dict[str, float] = {}
        """By the keys of a device file."""

    def device(self) -> Device:
        """With the nearest built-in device's figures for what was not measured."""
        return describe_local(self.ranks_here).model_copy(update=self.measured)

    def device_file(self) -> dict[str, Any] | None:
        if "measured_matmul_tflops" not in self.measured:
            return None
        device = self.device()
        values = device.model_dump(exclude={"sources", "sustained_matmul_tflops"}, exclude_none=True)
        values["bf16_tflops"] = max(device.bf16_tflops, self.measured["measured_matmul_tflops"])
        if len(self.hosts) > 1:
            values["devices_per_node"] = self.ranks_here
        values = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in values.items()}
        notes = f"`hyper-parallel doctor` measured {', '.join(self.measured)}. Other speeds are the nearest device's."
        return values | {"notes": notes}


def seconds_of(work: Callable[[], object], group: ProcessGroup | None = None) -> float:
    """The best of a few calls. With a `group`, all its ranks get that of the slowest."""
    times = []
    for _ in range(_REPEATS):
        get_platform().synchronize()
        start = time.perf_counter()
        work()
        get_platform().synchronize()
        times.append(time.perf_counter() - start)
    slowest = reduce_over(torch.tensor(times, device="cpu"), [group] if group else [], dist.ReduceOp.MAX)
    return float(slowest.min())


def largest_buffer() -> int:
    """In bytes: enough to reach a link's full rate, and little beside the device's memory."""
    return int(min(2**28, describe_local(1).memory_gib * 2**30 / 32))
