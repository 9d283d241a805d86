"""When a run saves, and when it stops before its end."""

import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.config import RunConfig
from hyper_parallel.core.patience import outside_timeout
from hyper_parallel.disk import sync
from hyper_parallel.errors import RunStopped
from hyper_parallel.launch.signals import StopRequest, cause_of
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.loop import TrainingLoop
from hyper_parallel.trainer.state.folder import RunFolder

logger = logging.getLogger(__name__)


class Votes(NamedTuple):
    """Clocks and signals differ between ranks, so each acts on the largest vote of all."""

    signal: int
    is_out_of_time: int
    is_save_due: int
    has_save_failed: int


class Saving:
    def __init__(
        self, config: RunConfig, folder: RunFolder, saver: Saver, request: StopRequest, launch_time: float
    ) -> None:
        self._train, self._output = config.train, config.output
        self._folder, self._saver, self._request = folder, saver, request
        self._launch_time, self._last_save = launch_time, time.monotonic()
        self._sound_step, self._pruning = -1, threading.Lock()
        self._unproven: list[int] = []
        """The steps of checkpoints that replace no earlier one yet, since their weights may be broken."""

    def votes(self) -> Votes:
        return Votes(
            signal=self._request.signal or 0,
            is_out_of_time=_have_passed(self._train.max_minutes, time.time() - self._launch_time),
            is_save_due=_have_passed(self._output.save_minutes, time.monotonic() - self._last_save),
            has_save_failed=self._saver.has_failed,
        )

    def after_step(self, loop: TrainingLoop, votes: Votes) -> RunStopped | None:
        """Save if that is due. If the run is to stop, return why, once the checkpoint is there."""
        if votes.has_save_failed:
            self._saver.wait()
        step, is_last = loop.step, loop.step == loop.total_steps
        if self._sound_step < 0 <= loop.sound_step:  # a kill may have left one too many
            self._unproven.append(loop.sound_step)
        self._sound_step = loop.sound_step
        if any(each <= self._sound_step for each in self._unproven):
            self._unproven = [each for each in self._unproven if each > self._sound_step]
            outside_timeout(self._prune)
        reason = cause_of(votes.signal) if votes.signal else None
        if votes.is_out_of_time:
            reason = reason or f"train.max_minutes={self._train.max_minutes:g}"
        every = self._output.save_every or self._output.keep_every
        is_multiple = every and step % every == 0
        path = self._folder.checkpoints.path_of(step)
        if reason:
            logger.info("Saving step %d, because of %s.", step, reason)
        if reason or is_multiple or (self._output.save_every if is_last else votes.is_save_due):
            self._saver.save(path, step, loop.optimizer_state(), loop.state().model_dump(), self._tidy)
            self._last_save = time.monotonic()
            self._unproven.append(step)
        if not reason or is_last:
            return None
        loop.check_weights()  # while the checkpoint is being written
        self._saver.wait()
        self._sound_step = step
        outside_timeout(self._prune)
        again = "it with output.resume=auto" if self._output.resume == "never" else "the same command"
        return RunStopped(f"Stopped by {reason}, and saved {path}. Run {again} to go on.")

    def _tidy(self) -> None:
        sync(self._folder.metrics_file)
        self._prune()

    def _prune(self) -> None:
        """Both the end of a save and the step that proves it call this, since either may come first."""
        if get_platform().get_rank() == 0:
            spared = [Path(self._output.resume).resolve()]
            with self._pruning:
                self._folder.checkpoints.prune(self._output.keep, self._output.keep_every, spared, self._sound_step)


def _have_passed(minutes: float | None, seconds: float) -> bool:
    return minutes is not None and seconds >= 60 * minutes
