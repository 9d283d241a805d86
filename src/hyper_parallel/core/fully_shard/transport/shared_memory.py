"""One block of memory, mapped by every rank of a group.

The file behind it never has a name: the first rank holds it open and the others reach it through `/proc`.
So the kernel frees it with the last mapping, however the processes end.
"""

import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from hyper_parallel.core.communication.agreement import broadcast_json
from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.fully_shard.transport.base import TransportUnavailableError

SHARED_MEMORY_DIR = Path("/dev/shm")


class NotOneHostError(TransportUnavailableError):
    pass


def map_shared_memory(size: int, group: ProcessGroup) -> Tensor:
    """`size` zeroed bytes that all ranks of `group` see."""
    with ExitStack() as open_file:
        offer = broadcast_json(_create(size, open_file) if group.rank() == 0 else {}, group)
        is_elsewhere = offer["host"] != _host()
        memory = None if is_elsewhere or "error" in offer else _map(offer, size)
        flags = torch.tensor([is_elsewhere, memory is None], dtype=torch.int32, device="cpu")
        any_elsewhere, any_failed = reduce_over(flags, [group], ReduceOp.MAX).tolist()
    if any_elsewhere:
        raise NotOneHostError("the ranks that shard are not all on one host")
    if any_failed or memory is None:
        raise TransportUnavailableError(offer.get("error", "the ranks cannot open each other's files under /proc"))
    return memory


def _create(size: int, open_file: ExitStack) -> dict[str, Any]:
    try:
        file = open_file.enter_context(tempfile.TemporaryFile(dir=SHARED_MEMORY_DIR))  # noqa: SIM115
        # Reserved now: a page that tmpfs cannot supply later ends the process with SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
    except (OSError, AttributeError) as error:  # macOS has neither the folder nor the call
        reason = getattr(error, "strerror", None) or "not supported"
        return {
            "host": _host(),
            "error": f"{SHARED_MEMORY_DIR} cannot hold {size / 2**30:.2f} GiB ({reason}); "
            "in Docker, --shm-size or --ipc=host makes room",
        }
    status = os.fstat(file.fileno())
    return {"host": _host(), "path": f"/proc/{os.getpid()}/fd/{file.fileno()}", "file": [status.st_dev, status.st_ino]}


def _map(offer: dict[str, Any], size: int) -> Tensor | None:
    try:
        status = Path(offer["path"]).stat()
        if [status.st_dev, status.st_ino] != offer["file"]:  # in another container, that is another process
            return None
        return torch.from_file(offer["path"], shared=True, size=size, dtype=torch.uint8, device="cpu")
    except (OSError, RuntimeError):
        return None


def _host() -> str:
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text() if boot_id.exists() else socket.gethostname()
