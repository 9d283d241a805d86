"""A run's checkpoints: `step-N` folders side by side."""

import json
import logging
import math
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path

from torch.distributed import ProcessGroup

from hyper_parallel.checkpoint.manifest import MANIFEST_NAME
from hyper_parallel.checkpoint.saved import Checkpoint, open_checkpoint
from hyper_parallel.core.communication.agreement import on_first_rank
from hyper_parallel.disk import delete
from hyper_parallel.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger(__name__)

RUN_SUBFOLDER = "checkpoints"
METRICS = "metrics.jsonl"
RUN_RECORD = "run.json"
LAST_WEIGHTS = "last-weights"
"""In the folder of a run whose last step has no checkpoint: one without optimizer state, to export from."""
_NAME = re.compile(r"step-(0|[1-9][0-9]*)")


class Series:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """The newest first."""
        matches = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*") if path.is_dir())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def open_newest(self, group: ProcessGroup | None = None, only_model: bool = False) -> Checkpoint | None:
        """The newest that is not damaged, or `None` if there is none at all. It raises if all are damaged."""
        damage = []
        for step in on_first_rank(self.steps, group):
            try:
                checkpoint = open_checkpoint(self.path_of(step), group, only_model)
            except DamagedCheckpointError as error:
                damage.append(str(error))
            else:
                for each in damage:
                    logger.warning("A checkpoint is damaged, so an earlier one is used: %s", each)
                return checkpoint
        if damage:
            raise DamagedCheckpointError("\n".join([f"Every checkpoint in {self.folder} is damaged:", *damage]))
        return None

    def prune(
        self, keep: int, keep_every: int | None = None, spared: Collection[Path] = (), up_to: float = math.inf
    ) -> None:
        """Of the checkpoints `up_to` a step, delete all but the newest `keep`."""
        for step in [step for step in self.steps() if step <= up_to][keep:]:
            if not (keep_every and step % keep_every == 0) and self.path_of(step).resolve() not in spared:
                try:
                    delete(self.path_of(step))
                except OSError as error:
                    logger.warning("The old checkpoint %s cannot be deleted: %s.", self.path_of(step), error.strerror)

    def set_aside(self, after_step: int, into: Path) -> None:
        """Move the checkpoints that a run which goes on from `after_step` must not take for its own."""
        for step in self.steps():
            if step > after_step:
                into.mkdir(exist_ok=True)
                names = (into / f"step-{step}{f'.{number}' if number else ''}" for number in count())
                moved = self.path_of(step).rename(next(path for path in names if not path.exists()))
                logger.info("%s is now %s.", self.path_of(step), moved)

    def clear_leftovers(self) -> None:
        """Of a run that was killed while it saved or deleted."""
        for path in self.folder.glob(".step-*"):
            if path.suffix == ".partial":
                logger.warning("The checkpoint %s was never completed, so it is not used.", path.name.split(".")[1])
            shutil.rmtree(path, ignore_errors=True)


def series_at(path: Path) -> tuple[Series, Series]:
    """`path` may be a run's folder, or the folder of its checkpoints."""
    return Series(path / RUN_SUBFOLDER), Series(path)


def open_named(path: Path, group: ProcessGroup | None = None, only_model: bool = False) -> Checkpoint:
    """The checkpoint at `path`, or the newest of the run there. With `only_model`, the one that it exported."""
    if on_first_rank(lambda: (path / MANIFEST_NAME).exists() or any(path.glob("weights-*.safetensors")), group):
        return open_checkpoint(path, group, only_model)
    if only_model and (best_step := on_first_rank(lambda: _best_step(path), group)):
        return open_checkpoint(Series(path / RUN_SUBFOLDER).path_of(best_step), group, only_model)
    if only_model and on_first_rank((path / LAST_WEIGHTS).exists, group):
        return open_checkpoint(path / LAST_WEIGHTS, group, only_model)
    for series in series_at(path):
        if newest := series.open_newest(group, only_model):
            return newest
    raise CheckpointError(f"{path} holds no checkpoint. Give a run's folder, or one of its {RUN_SUBFOLDER}/step-N.")


def final_checkpoint(run_folder: Path) -> Path | None:
    """For a run that has trained to its end: the one with the weights of its last step."""
    if (run_folder / LAST_WEIGHTS).exists():
        return run_folder / LAST_WEIGHTS
    with suppress(OSError, ValueError, LookupError):
        return _checkpoint_of(run_folder, json.loads((run_folder / METRICS).read_bytes().splitlines()[-1])["step"])
    return None


def exported_checkpoint(run_folder: Path) -> Path | None:
    """For a run that has trained to its end: the one with the weights that it exports."""
    best_step = _best_step(run_folder)
    return final_checkpoint(run_folder) if best_step is None else _checkpoint_of(run_folder, best_step)


def _checkpoint_of(run_folder: Path, step: int) -> Path | None:
    series = Series(run_folder / RUN_SUBFOLDER)
    return series.path_of(step) if step in series.steps() else None


def _best_step(run_folder: Path) -> int | None:
    with suppress(OSError, ValueError):
        return json.loads((run_folder / RUN_RECORD).read_bytes()).get("best_step")
    return None
