"""What a run calls out to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hyper_parallel.trainer.step import Metrics


class Callback:
    """Subclass it, and override any of these. Each is called on every rank, with the `Run`. See docs/python.md."""

    def on_start(self, run: Any) -> None:
        """Before the first step, also of a run that resumes."""

    def on_step(self, run: Any, metrics: Metrics) -> None:
        """After each step and its evaluation, if any. What the first rank adds to `metrics` is reported."""

    def on_evaluate(self, run: Any, metrics: Metrics) -> None:
        """After each of the run's evaluations. The first is before training, with a `step` of 0."""

    def on_save(self, run: Any, path: Path) -> None:
        """Once a checkpoint is whole on the disk."""

    def on_end(self, run: Any) -> None:
        """After the export, or the save of a run that was told to stop. Not after a failure."""

    def state_dict(self) -> Mapping[str, Any]:
        """The first rank's is saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        """When a run resumes, before `on_start`."""


class LockstepCallback(Callback):
    """One of the run's own, which fails on all ranks or on none. So they need not ask each other how it went."""


def overrides(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)
