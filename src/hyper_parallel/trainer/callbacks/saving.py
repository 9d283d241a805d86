"""When a run saves, and when it stops before its end."""

import logging
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.core.communication.collectives import all_ranks, reduce_over
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.disk import sync
from hyper_parallel.errors import RunStopped
from hyper_parallel.launch.signals import StopRequest, cause_of
from hyper_parallel.trainer.callbacks.base import LockstepCallback
from hyper_parallel.trainer.callbacks.hooks import Hooks
from hyper_parallel.trainer.loop import TrainingLoop
from hyper_parallel.trainer.step import Metrics

logger = logging.getLogger(__name__)


class Saving(LockstepCallback):
    def __init__(self, loop: TrainingLoop, hooks: Hooks) -> None:
        config = loop.prepared.config
        self._loop, self._hooks, self._folder = loop, hooks, loop.prepared.folder
        self._train, self._output = config.train, config.output
        self.saver = Saver(loop.model, loop.prepared.description, config.parallel.timeout_s)
        self.request = StopRequest()
        self.interruption: RunStopped | None = None
        self._last_save = time.monotonic()
        self._sound_step, self._pruning = -1, threading.Lock()
        self._unproven: list[int] = []
        """The steps of checkpoints that replace no earlier one yet, since their weights may be broken."""
        self._best_at: dict[int, int | None] = {}
        """For the step that the run started at and each that it has saved, the best one at that time."""

    def on_start(self, run: Any) -> None:
        self._note_best()

    def on_step(self, run: Any, metrics: Metrics) -> None:
        loop, step = self._loop, self._loop.step
        loop.check_held_out(metrics)
        if loop.is_finished:
            loop.check_weights()
        reason, is_due = self._vote()
        if self._sound_step < 0 <= loop.sound_step:  # a kill may have left one too many
            self._unproven.append(loop.sound_step)
        self._prune_if_proven()
        if reason:
            logger.info("Saving step %d, because of %s.", step, reason)
        every = self._output.save_every or self._output.keep_every
        is_wanted = (every and step % every == 0) or (loop.best and loop.best.step == step)
        if reason or is_wanted or (self._output.save_every if loop.is_finished else is_due):
            self._save(run)
        if reason and not loop.is_finished:
            again = "it with output.resume=auto" if self._output.resume == "never" else "the same command"
            path = self._folder.checkpoints.path_of(step)
            self.interruption = RunStopped(f"Stopped by {reason}, and saved {path}. Run {again} to go on.")

    def finish(self, run: Any) -> None:
        """When no step follows. A run that stops early then has a sound checkpoint to go on from."""
        if not self._loop.is_finished:
            if self._loop.step not in self._best_at:
                self._save(run)
            self._loop.check_weights()  # while the checkpoint is being written
        self.saver.wait()
        self._prune_if_proven()

    def _vote(self) -> tuple[str | None, bool]:
        """Why to stop, and whether it is time to save. Clocks and signals differ, so the ranks take the largest."""
        own = [
            self.request.signal or 0,
            _have_passed(self._train.max_minutes, time.time() - self._loop.prepared.launch_time),
            _have_passed(self._output.save_minutes, time.monotonic() - self._last_save),
            self.saver.has_failed,
        ]
        votes = reduce_over(torch.tensor(own, device="cpu"), all_ranks(), dist.ReduceOp.MAX)
        signal, is_out_of_time, is_due, has_save_failed = votes.tolist()
        if has_save_failed:
            self.saver.wait()
        out_of_time = f"train.max_minutes={self._train.max_minutes:g}" if is_out_of_time else None
        return cause_of(signal) if signal else out_of_time, bool(is_due)

    def _save(self, run: Any) -> None:
        loop, path = self._loop, self._folder.checkpoints.path_of(self._loop.step)
        state = loop.state().model_dump() | {"callbacks": self._hooks.states()}
        self._note_best()
        self.saver.save(path, loop.step, loop.optimizer_state(), state, self._tidy)
        self._last_save = time.monotonic()
        self._unproven.append(loop.step)
        if self._hooks.has_users("on_save"):
            self.saver.wait()
            self._hooks.call("on_save", run, path)

    def _note_best(self) -> None:
        self._best_at = self._best_at | {self._loop.step: self._loop.best.step if self._loop.best else None}

    def _prune_if_proven(self) -> None:
        self._sound_step = self._loop.sound_step
        if any(each <= self._sound_step for each in self._unproven):
            self._unproven = [each for each in self._unproven if each > self._sound_step]
            outside_timeout(self._prune)

    def _tidy(self) -> None:
        for file in filter(Path.exists, (self._folder.metrics_file, self._folder.samples_file)):
            sync(file)
        self._prune()

    def _prune(self) -> None:
        """Both the end of a save and the step that proves it call this, since either may come first."""
        if dist.get_rank() == 0:
            with self._pruning:
                series, sound_step = self._folder.checkpoints, self._sound_step
                # A run that is killed now goes back to this one, and needs what was the best then.
                newest = next((step for step in series.steps() if step <= sound_step), 0)
                bests = [series.path_of(best) for step, best in self._best_at.items() if best and step >= newest]
                spared = [path.resolve() for path in (Path(self._output.resume), *bests)]
                series.prune(self._output.keep, self._output.keep_every, spared, sound_step)


def _have_passed(minutes: float | None, seconds: float) -> bool:
    return minutes is not None and seconds >= 60 * minutes
