"""One writer for a folder. The kernel holds the lock, so it ends with the process, however that ends."""

import errno
import fcntl
import logging
import os
import socket
import time
from pathlib import Path
from typing import IO

from hyper_parallel.errors import ConfigError

logger = logging.getLogger(__name__)

_PATIENCE_S = 10.0  # the ranks of a killed launcher take a moment to notice


def lock_folder(folder: Path) -> IO[str]:
    """A file that holds the lock until it is closed. Forked workers do not inherit it."""
    file = (folder / ".lock").open("a+", encoding="utf-8")
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                logger.warning("%s cannot be locked (%s), so see that no other run uses it.", folder, error.strerror)
                return file
        if time.monotonic() > deadline:
            with file:
                file.seek(0)
                holder = file.read() or "which is starting"
            raise ConfigError(f"Another run, {holder}, is using {folder}. Stop it, or choose another output.dir.")
        time.sleep(0.1)


def sign(lock: IO[str]) -> None:
    """For the message that another run gets."""
    lock.truncate(0)
    lock.write(f"process {os.getpid()} on {socket.gethostname()}")
    lock.flush()
