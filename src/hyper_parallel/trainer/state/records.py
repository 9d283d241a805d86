"""What a checkpoint and a run's folder record of the run. Both are part of the checkpoint format."""

from typing import Any, Literal

from pydantic import BaseModel

from hyper_parallel.trainer.state.identity import Identity


class Lineage(BaseModel):
    """Stays the same over automatic resumes."""

    run_id: str
    identity: Identity
    origin: str | None
    """The path in `output.resume` that this line of checkpoints started from."""


class BestSoFar(BaseModel):
    """Of `train.best`."""

    step: int
    value: float
    measured_on: str
    """Values can be compared only while this stays the same."""
    evaluations_since: int = 0


class RunState(BaseModel):
    """A checkpoint's `state`. With the step, it also gives the learning rate."""

    lineage: Lineage
    position: dict[str, Any] | None = None
    """Where the next step's rows start."""
    tokens_seen: int = 0
    non_finite_steps: int = 0
    degrees: dict[str, int] | None = None
    """Of the layout that the saved random generators belong to."""
    precision: str | None = None
    best: BestSoFar | None = None
    callbacks: dict[str, Any] = {}
    """The states of the user's."""


class RunRecord(BaseModel):
    """`run.json`: the run that wrote to the folder last."""

    lineage: Lineage
    launch_time: float
    merge_adapter: bool = False
    export_dtype: str | None
    """`None` if it does not export."""
    stage: Literal["training", "exporting", "finished"] = "training"
    best_step: int | None = None
    """With `train.best`, once it has trained to its end."""
