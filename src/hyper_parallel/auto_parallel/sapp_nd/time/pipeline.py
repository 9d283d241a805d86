"""The real schedules, their what-if forms, and a simulation of them with transfers that take time."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from hyper_parallel.distributed.pipeline.schedule import Action, Kind, Schedule, make_schedule

Timeline = dict[Action, tuple[float, float]]


def bubble_rate(
    ranks: int,
    micro_batches: int,
    forward: float,
    backward: float,
    weights: float = 0.0,
    transfer: float = 0.0,
    schedule: str = "1f1b",
    chunks: int = 1,
) -> float:
    """The idle share of a pipeline of equal ranks, from the times of one micro-batch on one of them."""
    is_split = schedule == "zbv"
    times = {Kind.FORWARD: forward, Kind.BACKWARD: backward + weights * (not is_split), Kind.WEIGHTS: weights}
    order = make_schedule(schedule, ranks, 2 if is_split else chunks, micro_batches)
    timeline = simulate(order, lambda action: times[action.kind] * ranks / len(order.stage_ranks), transfer)
    return 1 - micro_batches * (forward + backward + weights) / max(end for _, end in timeline.values())


def simulate(schedule: Schedule, duration: Callable[[Action], float], transfer: float) -> Timeline:
    """Each action's start and end. A result takes `transfer` to reach another rank."""
    times: Timeline = {}
    free_at = [0.0] * len(schedule.actions)
    for action, rank, source, travels in _in_order(schedule):
        start = max(free_at[rank], times[source][1] + transfer * travels) if source else free_at[rank]
        free_at[rank] = start + duration(action)
        times[action] = start, free_at[rank]
    return times


@lru_cache(maxsize=64)
def _in_order(schedule: Schedule) -> list[tuple[Action, int, Action | None, bool]]:
    ranks = schedule.stage_ranks
    sources = {action: schedule.source_of(action) for action in schedule.timeline(lambda _: 0.0)}
    return [(a, ranks[a.stage], s, s is not None and ranks[s.stage] != ranks[a.stage]) for a, s in sources.items()]


@lru_cache(maxsize=256)
def schedule_for(name: str, ranks: int, chunks: int, micro_batches: int, pieces: int, is_lean: bool) -> Schedule:
    """The real schedule, or a what-if.

    Args:
        pieces: Into how many a row is cut (Sun et al., 2024). Actions then count pieces, and none starts its
            backward before its row's last piece has been through forward.
        is_lean: Interleave with one forward ahead for each later rank, in place of two.
    """
    real = make_schedule(name, ranks, chunks, micro_batches * pieces)
    if pieces == 1 and not is_lean:
        return real
    size, reordered = -(-micro_batches * pieces // max(1, micro_batches * pieces // ranks)), []
    for rank, actions in enumerate(real.actions):
        forwards, backwards = ([a for a in actions if a.kind is kind] for kind in (Kind.FORWARD, Kind.BACKWARD))
        ahead = actions.index(backwards[0]) - 1
        if is_lean and len(forwards) % (chunks * size) == 0:
            ahead = min(ahead, (chunks - 1) * size + ranks - 1 - rank)
        ahead += pieces - 1
        in_turn = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
        reordered.append((*forwards[:ahead], *in_turn, *backwards[len(in_turn) // 2 :]))
    return Schedule(real.stage_ranks, tuple(reordered))


def enough_micro_batches(name: str, ranks: int, micro_batches: int) -> int:
    """As few as show the schedule's warm-up, its steady state and its end."""
    if name != "interleaved":
        return min(micro_batches, 2 * ranks + 2 if name == "zbv" else ranks + 2)
    group = -(-micro_batches // max(1, micro_batches // ranks))
    return micro_batches if micro_batches <= 3 * group or 3 * group >= 4 * ranks else 3 * group


def in_flight(actions: Sequence[Action]) -> dict[int, int]:
    """For each of a rank's stages, the forwards that it holds when the rank holds most."""
    last = Kind.WEIGHTS if actions[-1].kind is Kind.WEIGHTS else Kind.BACKWARD
    held = Counter(dict.fromkeys(sorted({action.stage for action in actions}), 0))
    most, total, most_total = dict(held), 0, 0
    for action in actions:
        change = (action.kind is Kind.FORWARD) - (action.kind is last)
        held[action.stage] += change
        total += change
        if total > most_total:
            most, most_total = dict(held), total
    return most
