"""Where the package's log goes when it runs as a command."""

import logging
import os
import re
import sys
from typing import TextIO

# Control codes but for tab and newline, and Unicode's marks that reorder text or hide it.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\U000e0000-\U000e007f]")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, since the progress bar replaces them while it shows.
        if record.levelno < logging.WARNING:
            say(record.getMessage(), sys.stdout)
        else:
            say(f"warning: {record.getMessage()}", sys.stderr)


def escaped(text: str) -> str:
    """With the characters that a terminal would obey spelled out, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str, stream: TextIO | None = None) -> None:
    """All that we print goes through here, by default to standard output.

    A run must still save when nobody listens, as after Ctrl-C has ended the `tee` behind it.
    """
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        print(escaped(text).encode(encoding, errors="backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


def show_messages(rank: int) -> None:
    """Ranks have the same things to say, so only the first says them."""
    logger = logging.getLogger("hyper_parallel")
    logger.handlers, logger.propagate = [_Terminal()], False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
