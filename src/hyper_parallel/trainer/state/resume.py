"""Where a run starts: at its first step, at a checkpoint, or not at all because it has finished."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.checkpoint.series import open_named
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import on_first_rank
from hyper_parallel.errors import CheckpointError, ConfigError, DamagedCheckpointError
from hyper_parallel.trainer.state.folder import RunFolder
from hyper_parallel.trainer.state.identity import BATCH, Identity
from hyper_parallel.trainer.state.records import Lineage, RunRecord, RunState

logger = logging.getLogger(__name__)

_START_ANEW = "choose another output.dir, or set output.resume=never to start again"
_READ_OTHERWISE = "If your files and settings are unchanged, this version reads or labels some records otherwise."


@dataclass(frozen=True)
class Start:
    state: RunState
    checkpoint: Checkpoint | None = None
    is_branch: bool = False
    """Whether `output.resume` has turned away from what the folder holds."""

    @property
    def step(self) -> int:
        """The steps that are done."""
        return self.checkpoint.manifest.step if self.checkpoint else 0

    @property
    def global_batch(self) -> int:
        return self.state.lineage.identity.schedule[BATCH]


class StartFinder:
    """Make it on every rank, once the first has locked the folder."""

    def __init__(
        self, config: RunConfig, folder: RunFolder, data_description: Mapping[str, Any], is_batch_auto: bool
    ) -> None:
        self._output, self._folder, self._is_batch_auto = config.output, folder, is_batch_auto
        self._config, self._group = config, dist.group.WORLD
        self._identity = Identity(
            **on_first_rank(lambda: Identity.of(config, data_description).model_dump(), self._group)
        )
        record = on_first_rank(folder.read_record, self._group)
        self._record = RunRecord(**record) if record else None

    def find(self, launch_time: float) -> Start | None:
        """`None` if the run has finished."""
        resume, record = self._output.resume, self._record
        is_restart = record is not None and record.launch_time == launch_time
        if resume == "never" and not is_restart:
            return self._first_step(is_branch=True)
        if resume not in ("auto", "never"):
            return self._from_path(Path(resume).resolve())
        if record and record.stage == "finished":
            self._refuse(self._changes(record.lineage), "a finished run", self._folder.newest_checkpoint())
            self._check_export(record)
            return None
        try:
            checkpoint = self._folder.checkpoints.open_newest(self._group)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{error}\nRestore one from a backup, {_START_ANEW}.") from None
        if checkpoint is None:
            return self._first_step(is_branch=False)
        state = _state_of(checkpoint)
        self._refuse(self._changes(state.lineage), "checkpoints of a run", checkpoint.folder)
        return Start(state, checkpoint)

    def _first_step(self, is_branch: bool) -> Start:
        return Start(RunState(lineage=_new_lineage(self._identity, None)), is_branch=is_branch)

    def _from_path(self, path: Path) -> Start | None:
        """A job that names a checkpoint may be requeued, and must not go back to it then."""

        def is_this_run(lineage: Lineage) -> bool:
            return lineage.origin == str(path) and not self._changes(lineage)

        if self._record and is_this_run(self._record.lineage):
            if self._record.stage == "finished":
                self._check_export(self._record)
                return None
            with suppress(DamagedCheckpointError):
                newest = self._folder.checkpoints.open_newest(self._group)
                if newest and is_this_run(_state_of(newest).lineage):
                    return Start(_state_of(newest), newest)
        checkpoint = open_named(path, self._group)
        state = _state_of(checkpoint)
        earlier = state.lineage.identity.with_newer_keys(self._config)
        identity = self._as_resumed(earlier)
        if changes := identity.model_changes(earlier):
            raise ConfigError(_listed(f"{checkpoint.folder} is of another model:", changes, "Use that model."))
        if changes := identity.changes(earlier):
            logger.info("%s", _listed(f"Since {checkpoint.folder}:", changes))
        update: dict[str, Any] = {"lineage": _new_lineage(identity, str(path)), "non_finite_steps": 0}
        if identity.data_changes(earlier) and not identity.is_relabelled_from(state.lineage.identity):
            logger.info("The data is different, so it is read from its beginning.")
            update["position"] = None
        if identity.schedule["train.seed"] != earlier.schedule["train.seed"]:
            update["degrees"] = None
        return Start(state.model_copy(update=update), checkpoint, is_branch=True)

    def _as_resumed(self, earlier: Identity) -> Identity:
        return self._identity.with_batch_of(earlier) if self._is_batch_auto else self._identity

    def _changes(self, lineage: Lineage) -> list[str]:
        earlier = lineage.identity.with_newer_keys(self._config)
        changes = self._as_resumed(earlier).changes(earlier)
        if lineage.identity.is_of_first_release and self._identity.data_changes(earlier):
            changes.append(_READ_OTHERWISE)
        return changes

    def _refuse(self, changes: Sequence[str], what: str, checkpoint: Path | None) -> None:
        if changes:
            go_on = f"To go on with the new settings (but the same model), set output.resume={checkpoint}. "
            way_out = f"{go_on if checkpoint else ''}Otherwise undo the change, {_START_ANEW}."
            raise ConfigError(_listed(f"{self._output.setting('dir')} holds {what} that differs:", changes, way_out))

    def _check_export(self, record: RunRecord) -> None:
        def can_export_again() -> bool:
            return not self._folder.has_model() and self._folder.exported_checkpoint() is not None

        changed = [
            key for key in ("export_dtype", "merge_adapter") if getattr(record, key) != getattr(self._output, key)
        ]
        if self._output.export and changed and not on_first_rank(can_export_again, self._group):
            was = (
                f"output.{changed[0]}={getattr(record, changed[0])}".lower()
                if record.export_dtype
                else "output.export=false"
            )
            raise ConfigError(
                f"{self._output.setting('dir')} holds this run, which finished with {was}. "
                f"Use `hyper-parallel export` on it, {_START_ANEW}."
            )


def _state_of(checkpoint: Checkpoint) -> RunState:
    if "lineage" not in checkpoint.manifest.state:
        raise CheckpointError(
            f"{checkpoint.folder} was not saved by `hyper-parallel train`. Export it, and train that."
        )
    return RunState(**checkpoint.manifest.state)


def _new_lineage(identity: Identity, origin: str | None) -> Lineage:
    return Lineage(run_id=uuid.uuid4().hex[:12], identity=identity, origin=origin)


def _listed(heading: str, changes: Sequence[str], *after: str) -> str:
    return "\n".join([heading, *(f"  {change}" for change in changes), *after])
