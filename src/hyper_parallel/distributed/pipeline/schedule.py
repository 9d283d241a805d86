"""Schedules as data: a list of actions for each rank. Nothing here needs torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple


class Kind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    """Where the schedule has `WEIGHTS`, only the gradients that earlier stages wait for."""
    WEIGHTS = "W"


class Action(NamedTuple):
    kind: Kind
    stage: int
    micro_batch: int

    def __repr__(self) -> str:
        return f"{self.stage}{self.kind}{self.micro_batch}"


@dataclass(frozen=True)
class Schedule:
    stage_ranks: tuple[int, ...]
    actions: tuple[tuple[Action, ...], ...]
    """For each rank, in order."""

    def forward_only(self) -> "Schedule":
        forwards = (tuple(action for action in own if action.kind is Kind.FORWARD) for own in self.actions)
        return Schedule(self.stage_ranks, tuple(forwards))

    def source_of(self, action: Action) -> Action | None:
        """The action whose result `action` needs."""
        if action.kind is Kind.FORWARD:
            return action._replace(stage=action.stage - 1) if action.stage else None
        if action.kind is Kind.WEIGHTS:
            return action._replace(kind=Kind.BACKWARD)
        is_last = action.stage == len(self.stage_ranks) - 1
        return action._replace(kind=Kind.FORWARD) if is_last else action._replace(stage=action.stage + 1)

    def ideal_duration(self, action: Action) -> float:
        """On equal stages, in forwards."""
        return 2 if action.kind is Kind.BACKWARD and self.actions[0][-1].kind is not Kind.WEIGHTS else 1

    def timeline(self, duration: Callable[[Action], float] | None = None) -> dict[Action, tuple[float, float]]:
        """Each action's start and end, if transfers take no time. Raises `ValueError` if ranks would deadlock."""
        times: dict[Action, tuple[float, float]] = {}
        left, free_at = [list(reversed(own)) for own in self.actions], [0.0] * len(self.actions)
        while any(left):
            done = len(times)
            for rank, own in enumerate(left):
                while own and ((source := self.source_of(own[-1])) is None or source in times):
                    action, start = own.pop(), max(free_at[rank], times[source][1] if source else 0.0)
                    free_at[rank] = start + (duration or self.ideal_duration)(action)
                    times[action] = start, free_at[rank]
            if len(times) == done:
                raise ValueError(f"The ranks wait for each other, at {[own[-1] for own in left if own]}.")
        return times

    @cached_property
    def ideal_timeline(self) -> dict[Action, tuple[float, float]]:
        """Kept, since a search walks one schedule for many strategies and ranks."""
        return self.timeline()

    def receipts(self, rank: int) -> dict[Action, list[Action]]:
        """For each of `rank`'s actions, the other ranks' actions whose results it can start to receive before it.

        A send keeps its device busy until it is received, and an action may wait for its whole device, as the
        allocator does when memory is short. Receiving this early, no such wait lasts for ever.
        """
        times = self.ideal_timeline
        sources = (self.source_of(action) for action in self.actions[rank])
        left = sorted((s for s in sources if s and self.stage_ranks[s.stage] != rank), key=lambda s: -times[s][1])
        receipts: dict[Action, list[Action]] = {action: [] for action in self.actions[rank]}
        for action, due in receipts.items():
            while left and times[left[-1]][1] <= times[action][0]:
                due.append(left.pop())
        return receipts

    def idle_share(self, duration: Callable[[Action], float] | None = None) -> float:
        times = self.timeline(duration).values()
        return 1 - sum(end - start for start, end in times) / (len(self.actions) * max(end for _, end in times))


def ranks_of_stages(name: str, ranks: int, chunks: int) -> tuple[int, ...]:
    """`zbv` goes down the ranks and back up. The others start again at the first."""
    return (*range(ranks), *reversed(range(ranks))) if name == "zbv" else tuple(range(ranks)) * chunks


@lru_cache(maxsize=64)
def make_schedule(name: str, ranks: int, chunks: int, micro_batches: int) -> Schedule:
    stage_ranks = ranks_of_stages(name, ranks, chunks)
    if name == "zbv":
        return Schedule(stage_ranks, _zero_bubble(stage_ranks, micro_batches))
    return Schedule(stage_ranks, tuple(tuple(_looped(name, r, ranks, chunks, micro_batches)) for r in range(ranks)))


def _looped(name: str, rank: int, ranks: int, chunks: int, micro_batches: int) -> Iterator[Action]:
    """Some forwards ahead, and then one of each in turn (Narayanan et al., 2021).

    Micro-batches go round the ranks in equal groups. The last group is filled up with some that are then left
    out, which cannot make any rank wait longer.
    """
    groups = max(1, micro_batches // ranks)
    size = max(1, -(-micro_batches // groups))
    turns = [
        (chunk, first + i) for first in range(0, groups * size, size) for chunk in range(chunks) for i in range(size)
    ]
    forwards = [Action(Kind.FORWARD, chunk * ranks + rank, number) for chunk, number in turns]
    backwards = [Action(Kind.BACKWARD, (chunks - 1 - chunk) * ranks + rank, number) for chunk, number in turns]
    later_ranks = ranks - 1 - rank
    ahead = {"gpipe": len(turns), "1f1b": later_ranks, "interleaved": (chunks - 1) * size + 2 * later_ranks}[name]
    in_turn = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    ordered = [*forwards[:ahead], *in_turn, *backwards[len(in_turn) // 2 :]]
    return (action for action in ordered if action.micro_batch < micro_batches)


def _zero_bubble(stage_ranks: tuple[int, ...], micro_batches: int) -> tuple[tuple[Action, ...], ...]:
    """ZB-V (Qi et al., 2024), by letting each rank choose at each tick as if all actions took equally long.

    A rank holds no more activations than the first does under 1F1B. The weights' gradients fill the gaps.
    """
    stages, ranks, frame = len(stage_ranks), len(stage_ranks) // 2, Schedule(stage_ranks, ())
    done = dict.fromkeys(((kind, stage) for kind in Kind for stage in range(stages)), 0)
    actions: list[list[Action]] = [[] for _ in range(ranks)]

    def choose(rank: int) -> Action | None:
        down, up = rank, stages - 1 - rank
        held = {stage: done[Kind.FORWARD, stage] - done[Kind.WEIGHTS, stage] for stage in (down, up)}
        has_room = {up: held[down] + held[up] < stages, down: held[down] + held[up] + 1 < stages}
        oldest_first = sorted((down, up), key=lambda stage: done[Kind.WEIGHTS, stage])
        wishes = [(Kind.FORWARD, up), (Kind.BACKWARD, down), (Kind.FORWARD, down), (Kind.BACKWARD, up)]
        for kind, stage in (*wishes, *((Kind.WEIGHTS, stage) for stage in oldest_first)):
            action = Action(kind, stage, done[kind, stage])
            source = frame.source_of(action)
            is_ready = source is None or done[source.kind, source.stage] > source.micro_batch
            if is_ready and action.micro_batch < micro_batches and (kind is not Kind.FORWARD or has_room[stage]):
                return action
        return None

    while chosen := {rank: action for rank in range(ranks) if (action := choose(rank))}:
        for rank, action in chosen.items():
            actions[rank].append(action)
            done[action.kind, action.stage] += 1
    return tuple(map(tuple, actions))
