"""One writer for a folder. The kernel holds the lock, so it ends with the process, however that ends."""

import logging
import os
import socket
from pathlib import Path
from typing import IO

from hyper_parallel.disk import lock
from hyper_parallel.errors import ConfigError

logger = logging.getLogger(__name__)

_PATIENCE_S = 10.0  # the ranks of a killed launcher take a moment to notice


def lock_folder(folder: Path) -> IO[str]:
    """A file that holds the lock until it is closed. Forked workers do not inherit it."""
    file = (folder / ".lock").open("a+", encoding="utf-8")
    try:
        if not lock(file.fileno(), _PATIENCE_S):
            logger.warning("%s cannot be locked, so see that no other run uses it.", folder)
    except TimeoutError:
        with file:
            file.seek(0)
            holder = file.read() or "which is starting"
        raise ConfigError(f"Another run, {holder}, is using {folder}. Stop it, or choose another output.dir.") from None
    return file


def sign(lock: IO[str]) -> None:
    """For the message that another run gets."""
    lock.truncate(0)
    lock.write(f"process {os.getpid()} on {socket.gethostname()}")
    lock.flush()
