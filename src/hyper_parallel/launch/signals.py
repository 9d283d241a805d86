"""Signals that ask a run to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hyper_parallel.errors import Aborted, RunStopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_ECHO_S = 1.0  # one Ctrl-C may come twice: from the terminal, and from a wrapper that passes it on


class StopRequest:
    """The first stop signal that came, and whether a second Ctrl-C followed."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.is_urgent = False
        self._time = 0.0

    def note(self, number: int) -> None:
        if self.signal is None:
            self.signal, self._time = signal.Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _ECHO_S:
            self.is_urgent = True


class _Interruption(KeyboardInterrupt):
    """Passes through the `except Exception` of libraries."""


@contextmanager
def stop_requests(
    *, is_deferred: bool, can_abort: bool = True, request: StopRequest | None = None
) -> Iterator[StopRequest]:
    """Raise `RunStopped` at a stop signal, or if `is_deferred` only note it. A second Ctrl-C raises `Aborted`."""
    request = request or StopRequest()

    def handle(number: int, _frame: object) -> None:
        is_first = request.signal is None
        request.note(number)
        if (is_first and not is_deferred) or (request.is_urgent and can_abort):
            raise _Interruption

    # What the caller ignores stays ignored, as `nohup` expects. Only the main thread can have handlers.
    handled = [each for each in STOP_SIGNALS if signal.getsignal(each) not in (signal.SIG_IGN, None)]
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {each: signal.signal(each, handle) for each in handled if is_main}
    try:
        yield request
    except _Interruption:
        if request.is_urgent:
            raise aborted() from None
        raise RunStopped(f"Stopped by {cause_of(request.signal or signal.SIGINT)}, with nothing to save.") from None
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


def cause_of(number: int) -> str:
    return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


def aborted() -> Aborted:
    return Aborted("Stopped by a second Ctrl-C, without saving.")
