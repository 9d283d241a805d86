"""Calling the callbacks, so that what happens in one on a single rank, a failure or a stop, happens on all."""

import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from hyper_parallel.config import RunConfig
from hyper_parallel.config.classes import instance_named
from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.communication.side_group import side_group
from hyper_parallel.errors import ConfigError, HyperParallelError, error_named
from hyper_parallel.launch.messages import say
from hyper_parallel.launch.watchdog import unexpected
from hyper_parallel.platform import backend_timeout
from hyper_parallel.threads import in_background
from hyper_parallel.trainer.callbacks.base import Callback, LockstepCallback, overrides
from hyper_parallel.trainer.state.encoding import decoded, encoded
from hyper_parallel.trainer.step import Metrics

logger = logging.getLogger(__name__)

_GRACE_S = 15.0  # what a rank that has failed gives the others to come out of the same callback

_groups: WeakKeyDictionary[object, ProcessGroup] = WeakKeyDictionary()


class Hooks:
    """Make it on every rank, and call it on every rank."""

    def __init__(self, config: RunConfig, given: Sequence[Callback]) -> None:
        named = [instance_named(name, Callback, "train.callbacks") for name in config.train.callbacks]
        self._by_name = _by_name([*named, *given])
        self.users_callbacks = list(self._by_name.values())
        self.callbacks: list[Callback] = []
        """With the run's own, in the order of their calls."""
        self.wants_stop = self.is_stop_agreed = False
        self.failure: Exception | None = None
        names = gather_json(list(self._by_name), dist.group.WORLD)
        for rank in (rank for rank, each in enumerate(names) if each != names[0]):
            raise ConfigError(
                f"Rank 0 has the callbacks {names[0]}, but rank {rank} has {names[rank]}. Give all ranks the same, "
                "and ask for torch.distributed.get_rank() inside them."
            )
        self._group = _own_group(config.parallel.timeout_s) if self._by_name else dist.group.WORLD

    def has_users(self, hook: str) -> bool:
        return any(overrides(callback, hook) for callback in self.users_callbacks)

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in (each for each in self.callbacks if overrides(each, hook)):
            with nullcontext() if isinstance(callback, LockstepCallback) else self._on_all_ranks():
                getattr(callback, hook)(*arguments)
                if hook in ("on_step", "on_evaluate") and not isinstance(callback, LockstepCallback):
                    _make_plain(arguments[-1], type(callback).__name__)

    def states(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._by_name.items():
            if overrides(callback, "state_dict"):
                with self._on_all_ranks():
                    states[name] = encoded(callback.state_dict(), f"{name}.state_dict()")
        return states

    def load_states(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            if name not in self._by_name:
                logger.warning("The checkpoint has the state of the callback %s, which this run lacks.", name)
                continue
            with self._on_all_ranks():
                self._by_name[name].load_state_dict(decoded(state))

    def agree(self) -> None:
        if failure := self._exchange(None):
            self.failure = failure
            raise failure

    @contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            told = error if isinstance(error, HyperParallelError) else unexpected(error, dist.get_rank())
            if not wait([in_background(lambda: self._exchange(told))], _GRACE_S).done:
                # They may wait for this rank in a collective of the callback's, from which only its end frees them.
                say(unexpected(error, dist.get_rank()).for_user(), sys.stderr)
                os._exit(told.exit_code)
            raise
        self.agree()

    def _exchange(self, failure: HyperParallelError | None) -> HyperParallelError | None:
        """The first rank's failure, of those that have one."""
        assert self._group is not None
        own = torch.tensor([int(failure is not None), int(self.wants_stop)], device="cpu")
        has_any_failed, self.is_stop_agreed = map(bool, reduce_over(own, [self._group], dist.ReduceOp.MAX).tolist())
        if not has_any_failed:
            return None
        failures = gather_json(failure and [type(failure).__name__, str(failure)], self._group)
        return error_named(*next(filter(None, failures)))


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By their classes' own names, since a script's module is called otherwise when it is imported."""
    by_name, seen = {}, Counter[str]()
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"{callback!r} is no Callback. Subclass hyper_parallel.Callback, and pass an instance.")
        name = type(callback).__qualname__
        if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
            raise ConfigError(f"{name} has only one of state_dict and load_state_dict. Give it both, or neither.")
        seen[name] += 1
        by_name[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return by_name


def _own_group(timeout_s: float) -> ProcessGroup:
    """On any other, a failed rank's message could be taken for its part in a callback's own collective."""
    world = dist.group.WORLD
    if world not in _groups:
        side_group()  # with which gloo has found its interface
        _groups[world] = dist.new_group(backend="gloo", timeout=backend_timeout(timeout_s))
    return _groups[world]


def _make_plain(metrics: Metrics, author: str) -> None:
    for name, value in metrics.items():
        if hasattr(value, "item") and math.prod(value.shape) == 1:
            metrics[name] = value.item()
        elif not isinstance(value, int | float | str | None) and name != "samples":
            raise ConfigError(f"{author} made the metric {name!r} a {type(value).__name__}. Give one number, or text.")
