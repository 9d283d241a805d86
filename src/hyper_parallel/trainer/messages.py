"""Where the package's log goes when it runs as a command."""

import logging
import os
import sys
from typing import TextIO


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, since the progress bar replaces them while it shows.
        if record.levelno < logging.WARNING:
            say(record.getMessage(), sys.stdout)
        else:
            say(f"warning: {record.getMessage()}", sys.stderr)


def say(text: str, stream: TextIO) -> None:
    """A run must still save when nobody listens, as after Ctrl-C has ended the `tee` behind it."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, errors="backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


def show_messages(rank: int) -> None:
    """Ranks have the same things to say, so only the first says them."""
    logger = logging.getLogger("hyper_parallel")
    logger.handlers, logger.propagate = [_Terminal()], False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
