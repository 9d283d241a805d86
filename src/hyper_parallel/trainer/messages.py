"""Where the package's log goes when it runs as a command."""

import logging
import sys


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, since the progress bar replaces them while it shows.
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)


def show_messages(rank: int) -> None:
    """Ranks have the same things to say, so only the first says them."""
    logger = logging.getLogger("hyper_parallel")
    logger.handlers, logger.propagate = [_Terminal()], False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
