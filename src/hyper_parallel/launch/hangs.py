"""Noticing that a rank stands still, and saying where each rank is."""

import _thread
import re
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

WATCHDOG = "watchdog"
"""The name of the threads that make the report, and are left out of it."""

_PACKAGE = str(Path(__file__).parents[1])
_CALLERS_SHOWN = 4
_WAITING_ROOMS = ("/threading.py", "/selectors.py", "/concurrent/futures/thread.py")
_PROBE = signal.SIGVTALRM
_LONGEST_GAP_S = 1.0


class Pulse:
    """Tells another thread how long the main one has been inside a single call, such as a wait.

    Python runs a signal's handler once the main thread runs Python again. The signal is only simulated, so it
    interrupts nothing, and the handler is a builtin, which `torch.compile` does not see.

    Ask twice a second. A longer gap means that the whole process slept, as after Ctrl-Z, and does not count.
    """

    def __init__(self) -> None:
        self._asked: dict[int, float] = {}
        self._awake_s, self._last = 0.0, time.monotonic()
        signal.signal(_PROBE, self._asked.pop)

    def seconds_still(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._awake_s += min(self._last - last, _LONGEST_GAP_S)
        asked = self._asked.setdefault(_PROBE, self._awake_s)
        _thread.interrupt_main(_PROBE)
        return self._awake_s - asked


def place_of_threads(verb: str, main_stack: traceback.StackSummary | None = None) -> str:
    """Where the main thread is, unless its stack is given, and then a line for each other thread that is at work.

    On an accelerator, backward and its collectives run on a thread of autograd's, which has no name in Python.
    """
    stacks = {ident: traceback.extract_stack(frame) for ident, frame in sys._current_frames().items()}
    current = stacks.pop(threading.main_thread().ident or 0)
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    others = {
        f"    {_label(names.get(ident))} was in {place_of(stack)}"
        for ident, stack in stacks.items()
        if names.get(ident) != WATCHDOG and not _is_idle(stack)
    }
    return "\n".join([f"{verb} in {place_of(main_stack or current)}", *sorted(others)])


def _label(name: str | None) -> str:
    """Without a thread's number, so that ranks at the same place are listed together."""
    if name is None or name.startswith("Dummy-"):
        return "a thread of torch's"
    return f"the thread {re.sub(r'[-_][0-9]+', '', name)!r}"


def _is_idle(stack: traceback.StackSummary) -> bool:
    """Pools and the monitors of libraries wait for work in Python's own modules, with none of our code above."""
    is_ours = any(frame.filename.startswith(_PACKAGE) for frame in stack)
    return not is_ours and stack[-1].filename.endswith(_WAITING_ROOMS)


def place_of(stack: traceback.StackSummary) -> str:
    """The innermost call, and our own functions that led to it."""
    *outer, innermost = stack
    callers = [frame for frame in outer if frame.filename.startswith(_PACKAGE)][::-1][:_CALLERS_SHOWN]
    return " < ".join(f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in (innermost, *callers))


def hang_report(places: Mapping[int, str], size: int, timeout_s: float) -> str:
    ranks_at = defaultdict(list)
    for rank in range(size):
        ranks_at[places.get(rank, "did not answer: frozen, or cut off from the network")].append(rank)
    return "\n".join(
        [
            f"The run stood still for parallel.timeout_s={timeout_s:g}. If that is just slow, raise the timeout.",
            *(f"  {name_ranks(ranks)} {place}" for place, ranks in ranks_at.items()),
        ]
    )


def name_ranks(ranks: Sequence[int]) -> str:
    """`Ranks 0-2, 5`"""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"Rank {listed}" if len(ranks) == 1 else f"Ranks {listed}"
