"""Ending all ranks within seconds when one fails, dies or hangs, and with the first cause.

A rank that waits in a collective may never come back, so threads do the watching, and they end the process.
"""

import json
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from hyper_parallel.errors import HyperParallelError, RunError, RunStopped, error_named
from hyper_parallel.launch.hangs import WATCHDOG, Pulse, hang_report, place_of_threads
from hyper_parallel.launch.lifeline import Lifeline
from hyper_parallel.network import interface_advice
from hyper_parallel.platform import get_platform, leave_timeouts_to_watchdog
from hyper_parallel.threads import in_background

Announce = Callable[[HyperParallelError, bool], None]
"""Gets the first cause on every rank, and whether this rank is the one of its host to show it."""

_POLL_S = 0.5
_ANSWER_S = 2.0  # what the other ranks get to say their part
_ENDING_S = 10.0
_EARLY = 0.95  # ahead of the store's timeout, whose error says less
_FROM_A_BACKEND = re.compile(r"gloo/transport|[NH]CCL (error|communicator)")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)


class Watchdog:
    """It needs only the store, so it also covers forming the world, where gloo can wait for five times its timeout."""

    def __init__(self, store: dist.Store, timeout_s: float, announce: Announce) -> None:
        connection = store.clone()  # type: ignore[attr-defined]  # one on which nothing else waits
        self._store = dist.PrefixStore("watchdog", connection)
        self._rank, self._size = get_platform().get_rank(), get_platform().get_world_size()
        self._timeout_s, self._announce = timeout_s, announce
        self._pulse, self._parent = Pulse(), os.getppid()
        self._failed_wait: traceback.StackSummary | None = None
        self._ending, self._is_finishing, self._finished = threading.Lock(), False, threading.Event()
        self._lifeline: Lifeline | None = None
        leave_timeouts_to_watchdog()
        self._threads = [in_background(self._watch, WATCHDOG), in_background(self._watch_pulse, WATCHDOG)]

    def watch_neighbour(self) -> None:
        """Once the world has formed."""
        if self._size > 1:
            lifeline = self._lifeline = Lifeline(self._timeout_s)
            self._threads.append(in_background(lambda: self._watch_neighbour(lifeline), WATCHDOG))

    def finish(self) -> None:
        """Stop watching, once every rank has succeeded."""
        self._is_finishing = True
        if self._lifeline:
            self._lifeline.barrier()
            self._lifeline.say_farewell()
        self._finished.set()
        for thread in self._threads:
            thread.result()

    def fail(self, error: Exception) -> NoReturn:
        """For what the main thread raised."""
        if isinstance(error, RunStopped):
            time.sleep(_POLL_S)  # a launcher also sends SIGTERM when a rank has died, and that is the cause then
        if isinstance(error, HyperParallelError):
            self._end(lambda: error)
        if isinstance(error, dist.DistError) or _FROM_A_BACKEND.search(str(error)):
            self._failed_wait = traceback.extract_tb(error.__traceback__)
            if _TIMED_OUT.search(str(error)):
                self._end(self._hang)
            time.sleep(_ANSWER_S)  # a lost connection is usually the effect of a cause that is on its way
        self._end(lambda: unexpected(error, self._rank))

    def _watch(self) -> None:
        while not self._finished.wait(_POLL_S):
            if self._launcher_is_gone():
                self._end(lambda: RunError(f"The launcher of rank {self._rank} is gone."))
            try:
                if self._store.check(["alarm"]):
                    self._end(self._answer_alarm)
            except dist.DistError:
                if not self._is_finishing:
                    self._end(_lost_store)

    def _watch_pulse(self) -> None:
        """On a thread of its own, since a frozen rank may block the store."""
        while not self._finished.wait(_POLL_S):
            if self._pulse.seconds_still() > _EARLY * self._timeout_s and self._size > 1 and not self._is_finishing:
                self._end(self._hang)

    def _watch_neighbour(self, lifeline: Lifeline) -> None:
        if not lifeline.ends_in_farewell():
            self._end(lambda: death_of(lifeline.preceding))

    def _launcher_is_gone(self) -> bool:
        """Its ranks would otherwise train on, and keep the run's folder locked."""
        if launcher := multiprocessing.parent_process():
            return not launcher.is_alive()
        return dist.is_torchelastic_launched() and os.getppid() != self._parent

    def _hang(self) -> HyperParallelError:
        if self._store.add("hangs", 1) > 1:
            return self._answer_alarm()
        self._store.set("alarm", "hang")
        self._tell_place()
        keys = {rank: f"place/{rank}" for rank in range(self._size)}
        self._await(list(keys.values()))
        places = {rank: self._store.get(key).decode() for rank, key in keys.items() if self._store.check([key])}
        report = hang_report(places, self._size, self._timeout_s)
        return RunError(
            report if self._lifeline else f"{report}\nThe ranks were still connecting. {interface_advice()}"
        )

    def _answer_alarm(self) -> HyperParallelError:
        self._tell_place()
        self._await(["cause"], 3 * _ANSWER_S)
        return RunError("Another rank raised an alarm, and did not say why.")

    def _tell_place(self) -> None:
        verb = "waited" if self._failed_wait or self._pulse.seconds_still() > _POLL_S else "was busy"
        self._store.set(f"place/{self._rank}", place_of_threads(verb, self._failed_wait))

    def _await(self, keys: list[str], seconds: float = _ANSWER_S) -> None:
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _end(self, own_cause: Callable[[], HyperParallelError]) -> NoReturn:
        """Offer a cause, and exit with whichever was offered first."""
        self._ending.acquire()  # for good: the first thread to get here ends the process
        cause, is_speaker = _lost_store(), self._rank == 1 or os.environ.get("LOCAL_RANK") == "0"

        def exit_in_time() -> None:  # a frozen store never answers
            time.sleep(_ENDING_S)
            self._exit(cause, is_speaker)

        in_background(exit_in_time, WATCHDOG)
        try:
            with suppress(dist.DistError):
                own = own_cause()
                cause = cause if isinstance(own, RunError) else own  # without the store, a failure may be a mere effect
                offer = json.dumps([type(own).__name__, str(own)])
                cause = error_named(*json.loads(self._store.compare_set("cause", "", offer)))
                self._store.set("alarm", "cause")
                is_speaker = self._store.add(f"speakers/{os.environ.get('GROUP_RANK')}", 1) == 1
                if self._store.add("informed", 1) == self._size:
                    self._store.set("all informed", "yes")
                if self._rank == 0:  # the store may end with it
                    self._await(["all informed"], 2 * _POLL_S)
        finally:
            self._exit(cause, is_speaker)

    def _exit(self, cause: HyperParallelError, is_speaker: bool) -> NoReturn:
        try:
            self._announce(cause, is_speaker)
            sys.stdout.flush()
        finally:
            os._exit(cause.exit_code)  # a clean exit would wait for collectives that will never finish


def unexpected(error: Exception, rank: int) -> RunError:
    return RunError(f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def death_of(rank: int) -> RunError:
    return RunError(f"Rank {rank} died without a word. It may have been killed, as when its host is out of memory.")


def _lost_store() -> HyperParallelError:
    return RunError("The store at MASTER_ADDR does not answer, so rank 0 or its host has died or is frozen.")
