"""How long a whole run takes."""

import math
from dataclasses import replace

from hyper_parallel.auto_parallel.run_length import TrainingData, rows_and_tokens
from hyper_parallel.auto_parallel.sapp_nd.placement import Placement
from hyper_parallel.auto_parallel.sapp_nd.pricing import Pricing

_LEAST_ROW = 16  # on a rank; fewer tokens take no less time


def run_hours(placement: Placement, data: TrainingData | None) -> float | None:
    """If the number of steps is known. With `data`, a step is priced at its mean row, and else at full ones."""
    job, (rows, tokens) = placement.job, rows_and_tokens(data)
    if not (steps := job.config.train.steps or job.config.train.epochs * rows / job.global_batch):
        return None
    if rows:
        placement = _with_rows_of(placement, math.ceil(tokens / rows / job.documents))
    return steps * placement.time.step_s / 3600


def duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.2f} hours"
    return f"{hours * 60:.1f} minutes" if hours >= 1 / 60 else f"{hours * 3600:.1f} seconds"


def _with_rows_of(placement: Placement, length: int) -> Placement:
    """The update, the gathers and the host's time do not shrink with a row, so the step is priced again."""
    job, model = placement.job, placement.pricing.model
    length = min(max(length, _LEAST_ROW * job.strategy.cp, model.images.most_tokens), job.config.data.seq_len)
    shorter = replace(job, config=job.config.with_values({"data.seq_len": length}))
    return Placement(Pricing(model, shorter), placement.counts, placement.recompute)
