"""Pausing Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collector() -> Iterator[None]:
    """Importing torch and walking schedules make millions of objects, which Python would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
