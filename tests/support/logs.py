"""Hearing the package's warnings on a rank, where pytest's fixtures do not reach."""

import logging
from contextlib import contextmanager
from unittest import mock


@contextmanager
def warnings_heard():
    heard, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    with mock.patch.object(logging.getLogger("hyper_parallel"), "handlers", [handler]):
        yield heard
