"""A run's folder. Only the first rank changes it."""

import json
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from hyper_parallel.checkpoint.huggingface.safetensors_files import MAX_FILE_BYTES
from hyper_parallel.checkpoint.series import (
    LAST_WEIGHTS,
    METRICS,
    RUN_RECORD,
    RUN_SUBFOLDER,
    Series,
    exported_checkpoint,
    final_checkpoint,
)
from hyper_parallel.config import RunConfig, dump_config
from hyper_parallel.disk import delete, replace_text
from hyper_parallel.errors import ConfigError
from hyper_parallel.trainer.state.lock import lock_folder, sign
from hyper_parallel.trainer.state.records import RunRecord


class RunFolder:
    def __init__(self, config: RunConfig) -> None:
        self._config, self._setting = config, config.output.setting("dir")
        self.path = Path(config.output.dir)
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / METRICS
        self.samples_file = self.path / "samples.jsonl"
        self.model = self.path / "model"
        self.last_weights = self.path / LAST_WEIGHTS
        self.checkpoints = Series(self.path / RUN_SUBFOLDER)
        self._record_file = self.path / RUN_RECORD
        self._lock: IO[str] | None = None

    def check(self) -> None:
        """Raise if the run cannot write here, or would overwrite what is not its own."""
        if not self._nearest_existing().is_dir() or not os.access(self._nearest_existing(), os.W_OK | os.X_OK):
            raise ConfigError(f"{self._setting} cannot be written to, because of {self._nearest_existing()}.")
        starts_from = {Path(each).resolve() for each in (self._config.model.path, self._config.model.adapter) if each}
        if not self._record_file.exists() and not self.checkpoints.steps():
            for taken in filter(Path.exists, (self.config_file, self.metrics_file, self.model)):
                raise ConfigError(f"{self._setting} is not a run's folder, and has {taken.name} in it. Choose another.")
        elif starts_from & {self.model.resolve(), _previous(self.model).resolve()}:
            raise ConfigError(f"{self._setting} would overwrite the model that this run starts from. Choose another.")

    def lock(self) -> None:
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock_folder(self.path)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def read_record(self) -> dict[str, Any] | None:
        try:
            record = RunRecord.model_validate_json(self._record_file.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise ConfigError(
                f"{self._record_file} is not a run's record. Move it, or choose another folder."
            ) from None
        if record.stage == "exporting" and (self.has_model() or record.best_step or self.final_checkpoint()):
            record.stage = "finished"  # nothing is left to train
        return record.model_dump()

    def newest_checkpoint(self) -> Path | None:
        return next(map(self.checkpoints.path_of, self.checkpoints.steps()), None)

    def has_model(self) -> bool:
        return any(self.model.glob("*.safetensors"))

    def final_checkpoint(self) -> Path | None:
        return final_checkpoint(self.path)

    def exported_checkpoint(self) -> Path | None:
        return exported_checkpoint(self.path)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def go_back_to(self, sound_step: int) -> str:
        """Set aside the checkpoints whose weights may be broken, and say what is left."""
        aside, doubtful = (
            _previous(self.checkpoints.folder),
            any(step > sound_step for step in self.checkpoints.steps()),
        )
        with self._writing():
            self.checkpoints.set_aside(sound_step, aside)
        said = f" Checkpoints that may be broken are now in {aside}." * doubtful
        if good := self.newest_checkpoint():
            said += f" To go on from the last good one with other settings, set output.resume={good}."
        return said

    def start(
        self, config: RunConfig, record: RunRecord, checkpoint: Path | None, step: int, is_branch: bool, room: int
    ) -> None:
        """Set aside all that does not lead up to `checkpoint`, and check that there is `room` for the model.

        A run that is killed in here finds the same checkpoint again.
        """
        is_own = checkpoint is not None and checkpoint.resolve().parent == self.checkpoints.folder.resolve()
        kept_steps = step if is_own else 0
        with self._writing():
            assert self._lock
            sign(self._lock)
            self.checkpoints.clear_leftovers()
            if (free := self.free_bytes()) < room:
                raise ConfigError(
                    f"{self._setting} has {free / 2**30:.2f} GiB free, and the trained model will need "
                    f"{room / 2**30:.2f}. Make room, or choose another folder."
                )
            largest, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
            if largest != resource.RLIM_INFINITY and largest < min(room, MAX_FILE_BYTES):
                raise ConfigError(
                    f"`ulimit -f` allows files of {largest:,} bytes, and the trained model will need one of "
                    f"{min(room, MAX_FILE_BYTES):,}. Raise that limit."
                )
            for draft in self.path.glob(f".{LAST_WEIGHTS}.*"):
                shutil.rmtree(draft, ignore_errors=True)
            if is_branch and checkpoint is None and self.checkpoints.steps():
                delete(_previous(self.checkpoints.folder))
            self.checkpoints.set_aside(kept_steps, _previous(self.checkpoints.folder))
            if self.has_model():
                delete(self.last_weights)
            for result in filter(Path.exists, (self.last_weights, self.model)):  # or it would be taken for this run's
                delete(_previous(result))
                result.rename(_previous(result))
            self.write_record(record)
            _trim(self.metrics_file, kept_steps, is_branch)
            if self.samples_file.exists():  # a run that starts anew completes its prompts at step 0 again
                _trim(self.samples_file, kept_steps or -1, is_branch)
            replace_text(self.config_file, dump_config(config))

    def write_record(self, record: RunRecord) -> None:
        with self._writing():
            replace_text(self._record_file, record.model_dump_json(indent=2) + "\n")

    def update_record(self, **values: Any) -> None:
        self.write_record(RunRecord(**(self.read_record() or {}) | values))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"{self._setting} cannot be written to: {error}.") from None

    def _nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.absolute().parents) if path.exists())


def _previous(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.previous")


def _trim(file: Path, steps: int, keeps_copy: bool) -> None:
    text = file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
    kept = "".join(takewhile(lambda line: _is_up_to(line, steps), text.splitlines(keepends=True)))
    if keeps_copy and kept != text:
        replace_text(file.with_suffix(".previous.jsonl"), text)
    replace_text(file, kept)


def _is_up_to(line: str, step: int) -> bool:
    try:
        return line.endswith("\n") and json.loads(line)["step"] <= step
    except (ValueError, LookupError, TypeError):  # cut short by a kill
        return False
