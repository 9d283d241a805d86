"""A job's layers in their stages, and what a step of them takes."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from hyper_parallel.auto_parallel.sapp_nd.job import Layer
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.allocations import Allocations
from hyper_parallel.auto_parallel.sapp_nd.pricing import Pricing
from hyper_parallel.auto_parallel.sapp_nd.terms import GIB
from hyper_parallel.auto_parallel.sapp_nd.time.network import Group, host_link_s, transfer_s
from hyper_parallel.auto_parallel.sapp_nd.time.pipeline import Timeline, enough_micro_batches, simulate
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import WorkKind
from hyper_parallel.auto_parallel.sapp_nd.walk import Walk
from hyper_parallel.config.memory import BlockRecompute
from hyper_parallel.distributed.pipeline.schedule import Kind

_SIMULATED_ACTIONS = 2048  # beyond these, and beyond the schedule's phases, the steady state is extrapolated


class StepTime(NamedTuple):
    step_s: float
    bubble_rate: float
    timeline: Timeline
    """Of the micro-batches that were simulated."""


class Placement:
    """`counts` holds the blocks of each stage, and `recompute` a setting for each block."""

    def __init__(self, pricing: Pricing, counts: Sequence[int], recompute: Sequence[BlockRecompute]) -> None:
        self.pricing, self.job, self.counts, self.recompute = pricing, pricing.job, tuple(counts), tuple(recompute)
        blocks = [pricing.block(index, setting) for index, setting in enumerate(recompute)]
        self.stages: list[list[Layer]] = [blocks[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
        self.stages[0].insert(0, pricing.embedding)
        self.stages[-1].append(pricing.head)
        self.stage_ranks = self.job.schedule(1).stage_ranks

    @property
    def summary(self) -> str:
        job, strategy = self.job, self.job.strategy
        parts = [self.pricing.plan.model_copy(update={"strategy": strategy}).summary]
        if strategy.pp_schedule == "interleaved":
            parts.append(f"{strategy.chunks} chunks")
        if strategy.pp_regather:
            parts.append("regather")
        parts.append(f"{job.micro_batches} x {job.rows} rows")
        for setting, blocks in Counter(each for each in self.recompute if each != "none").items():
            parts.append(f"recompute {setting if isinstance(setting, str) else '+'.join(setting)} in {blocks}")
        return ", ".join(parts + [f"swap {job.swap}"] * (job.swap != "none"))

    def stages_of(self, rank: int) -> dict[int, list[Layer]]:
        return {number: stage for number, stage in enumerate(self.stages) if self.stage_ranks[number] == rank}

    @cached_property
    def allocations(self) -> list[Allocations]:
        """Of each rank of the pipeline."""
        walk = partial(Walk, self.pricing.engine, self.pricing.model.formulas, self.pricing.ends)
        return [walk(rank, self.stages_of(rank)).run() for rank in range(self.job.strategy.pp)]

    @property
    def peak(self) -> float:
        return max(allocations.peak for allocations in self.allocations)

    def saved_on_host(self, rank: int) -> float:
        return self.pricing.engine.saved_on_host([layer for stage in self.stages_of(rank).values() for layer in stage])

    @cached_property
    def host_peak(self) -> float:
        return max(each.host_peak + self.saved_on_host(rank) for rank, each in enumerate(self.allocations))

    @property
    def fits_host(self) -> bool:
        return self.host_peak <= self.job.device.host_memory_gib * GIB

    @property
    def is_safe(self) -> bool:
        """Whether it fits with the allocator's headroom."""
        return self.peak <= self.job.safe_budget and self.fits_host

    @cached_property
    def time(self) -> StepTime:
        job, engine = self.job, self.pricing.engine
        ranks, is_split = job.strategy.pp, job.strategy.pp_schedule == "zbv"
        durations, per_micro_batch, once = [], [0.0] * ranks, [0.0] * ranks
        for rank, stage in zip(self.stage_ranks, self.stages, strict=True):
            forward, backward, weights = map(math.fsum, zip(*map(engine.pass_seconds, stage), strict=True))
            # A stage waits for its last block's tensors to leave, and for them to return.
            swapped = next((layer.activations.swapped for layer in reversed(stage) if layer.is_block), {})
            forward, backward = (each + host_link_s(job.device, sum(swapped.values())) for each in (forward, backward))
            durations.append(
                {Kind.FORWARD: forward, Kind.BACKWARD: backward + weights * (not is_split), Kind.WEIGHTS: weights}
            )
            per_micro_batch[rank] += (forward + backward + weights) * job.pieces
            once[rank] += sum(map(engine.step_seconds, stage))
        count = job.micro_batches
        if 2 * count * job.pieces * len(self.stages) > _SIMULATED_ACTIONS:
            count = enough_micro_batches(job.strategy.pp_schedule, ranks, count)
        timeline = simulate(job.schedule(count), lambda action: durations[action.stage][action.kind], self.transfer_s)
        span = max(end for _, end in timeline.values()) + (job.micro_batches - count) * self._period(per_micro_batch)
        idle = 1 - job.micro_batches * sum(per_micro_batch) / ranks / span
        return StepTime(span + max(once), max(idle, 0.0) if ranks > 1 else 0.0, timeline)

    @property
    def transfer_s(self) -> float:
        job, size = self.job, float(self.pricing.ends.hidden_bytes)
        size /= 1 if self.pricing.engine.sends_whole_hidden else job.strategy.tp
        stride = job.device.devices_per_node if job.devices > job.device.devices_per_node else 1
        return transfer_s(job.device, WorkKind.RING, Group(min(job.strategy.pp, 2), stride), size)

    def _period(self, per_micro_batch: list[float]) -> float:
        """Under 1F1B, as many micro-batches as ranks make a round trip at a time."""
        ranks, pieces = len(per_micro_batch), self.job.pieces
        round_trip = sum(per_micro_batch) + 2 * (ranks - 1) * self.transfer_s * pieces
        is_tight = self.job.strategy.pp_schedule == "1f1b" and pieces == 1
        return max(*per_micro_batch, round_trip / ranks * is_tight)
