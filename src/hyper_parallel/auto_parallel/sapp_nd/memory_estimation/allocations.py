"""One rank's allocations over a step, and the ledger that follows from them."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from hyper_parallel.auto_parallel.sapp_nd.terms import Bytes, MemType, Term


class Entry(NamedTuple):
    layer: str
    term: Term
    most: float
    at_peak: float


class Allocations:
    """With `keeps_buffers`, a pooled buffer is never freed, and serves again only for the same size, as on the CPU."""

    def __init__(self, keeps_buffers: bool = False) -> None:
        self.total = self.peak = self.on_host = self.host_peak = 0.0
        self.peak_moment = ""
        self.moments: list[tuple[str, float]] = []
        """Each labelled part of the step, with the most that is held during it."""
        self._changes: list[tuple[str, Bytes, float]] = []
        self._start = self._peak_index = 0
        self._keeps_buffers, self._idle = keeps_buffers, Counter[Hashable]()
        self.roles: dict[str, str] = {}
        """By the names of frozen models' layers. Each such model has its own pools, and its own lines in the ledger."""

    def begin_step(self) -> None:
        """Forget the peaks so far."""
        self.peak, self.moments, self._start = 0.0, [], len(self._changes)
        self.begin("start")

    def begin(self, moment: str) -> None:
        self.moments.append((moment, 0.0))
        self.hold("", {})

    def hold(self, layer: str, sizes: Bytes, times: float = 1.0) -> None:
        self._changes.append((layer, _as_frozen(sizes) if layer in self.roles else sizes, times))
        total = self.total = self.total + sum(sizes.values()) * times
        if times > 0 and self.moments and total > self.moments[-1][1]:
            self.moments[-1] = self.moments[-1][0], total
            if total > self.peak:
                self.peak, self.peak_moment, self._peak_index = total, self.moments[-1][0], len(self._changes)

    def touch(self, layer: str, sizes: Bytes) -> None:
        """Hold for a moment."""
        self.hold(layer, sizes)
        self.hold(layer, sizes, -1)

    def hold_on_host(self, size: float) -> None:
        self.on_host += size
        self.host_peak = max(self.host_peak, self.on_host)

    def take(self, layer: str, term: Term, size: float, pool: Hashable) -> None:
        pool = pool, self.roles.get(layer)
        if self._idle[pool, size]:
            self._idle[pool, size] -= 1
            self.hold("", {Term.IDLE_BUFFERS: size}, -1)
        self.hold(layer, {term: size})

    def give_back(self, layer: str, term: Term, size: float, pool: Hashable) -> None:
        self.hold(layer, {term: size}, -1)
        if self._keeps_buffers:
            self._idle[(pool, self.roles.get(layer)), size] += 1
            self.hold("", {Term.IDLE_BUFFERS: size})

    def ledger(self) -> tuple[list[Entry], dict[MemType | Term, float]]:
        """Also returns the most that each type and each term reaches. They do not all do so at one moment."""
        held: defaultdict[Any, float] = defaultdict(float)
        most: defaultdict[Any, float] = defaultdict(float)
        at_peak: dict[Any, float] = {}
        for number, (layer, sizes, times) in enumerate(self._changes, 1):
            for term, size in sizes.items():
                for key in ((layer, term), term, term.type):
                    now = held[key] = held[key] + size * times
                    if now > most[key]:
                        most[key] = now
            if number == self._start:
                most = held.copy()
            if number == self._peak_index:
                at_peak = dict(held)
        lines = ((key, size) for key, size in most.items() if isinstance(key, tuple) and size >= 1)
        return [Entry(key[0], key[1], size, max(at_peak.get(key, 0.0), 0.0)) for key, size in lines], most


def _as_frozen(sizes: Bytes) -> Bytes:
    merged: Bytes = {}
    for term, size in sizes.items():
        merged[term.when_frozen] = merged.get(term.when_frozen, 0.0) + size
    return merged
