from collections import Counter
from functools import cache
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.distributed.pipeline.schedule import Action, Kind, Schedule, make_schedule

SHAPES = st.sampled_from(
    [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("interleaved", 5), ("zbv", 2)]
)


def most_held(actions, released_by):
    return max(accumulate((action.kind is Kind.FORWARD) - (action.kind is released_by) for action in actions))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SHAPES, st.integers(2, 9), st.integers(0, 30))
def test_every_action_comes_once_and_no_rank_waits_for_ever(shape, ranks, micro_batches):
    name, chunks = shape
    schedule = make_schedule(name, ranks, chunks, micro_batches)
    kinds = list(Kind)[: 3 if name == "zbv" else 2]
    expected = [Action(k, s, m) for k in kinds for s in range(ranks * chunks) for m in range(micro_batches)]
    assert Counter(action for own in schedule.actions for action in own) == Counter(expected)
    assert all(
        schedule.stage_ranks[action.stage] == rank for rank, own in enumerate(schedule.actions) for action in own
    )
    assert len(schedule.timeline(lambda action: 1)) == len(expected)
    assert len(schedule.forward_only().timeline(lambda action: 1)) == len(expected) // len(kinds)
    for own in schedule.actions:  # a stage reduces its gradients after the micro-batch with the highest number
        for kind, stage in {action[:2] for action in own}:
            assert [a.micro_batch for a in own if a[:2] == (kind, stage)] == list(range(micro_batches))


def finishes_if_actions_wait_for_their_sends(schedule, receipts):
    """A rank starts its receives in order, each once it has been sent, and acts once all its sends are received."""
    steps = [
        [step for action in own for step in (*(("receive", s) for s in receipts(rank)[action]), ("act", action))][::-1]
        for rank, own in enumerate(schedule.actions)
    ]
    sent, done = {action for own in steps for kind, action in own if kind == "receive"}, set()
    under_way = [set() for _ in steps]
    while any(steps):
        before = sum(map(len, steps))
        for rank, own in enumerate(steps):
            while own and (own[-1][1] in done if own[-1][0] == "receive" else not under_way[rank]):
                _, action = own.pop()
                done.add(action)
                under_way[schedule.stage_ranks[action.stage]] ^= {action} & sent
        if before == sum(map(len, steps)):
            return False
    return True


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SHAPES, st.integers(2, 6), st.integers(1, 16))
def test_no_rank_waits_for_ever_for_its_device_to_finish_a_send(shape, ranks, micro_batches):
    schedule = make_schedule(shape[0], ranks, shape[1], micro_batches)
    for each in (schedule, schedule.forward_only()):
        assert finishes_if_actions_wait_for_their_sends(each, cache(each.receipts))


def test_receiving_only_when_needed_could_wait_for_ever():
    schedule = make_schedule("interleaved", 2, 2, 4)

    def when_needed(rank):
        sources = {action: schedule.source_of(action) for action in schedule.actions[rank]}
        return {a: [s] if s and schedule.stage_ranks[s.stage] != rank else [] for a, s in sources.items()}

    assert not finishes_if_actions_wait_for_their_sends(schedule, when_needed)


def test_a_deadlock_is_noticed():
    first, second = make_schedule("1f1b", 2, 1, 2).actions
    with pytest.raises(ValueError, match=r"wait for each other, at \[0B0, 1F1\]"):
        Schedule((0, 1), ((first[0], first[2], first[1], first[3]), (second[2], *second[:2], second[3]))).timeline(
            lambda _: 1
        )


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 4), (4, 8), (4, 12), (8, 32)])
def test_idle_shares_and_memory_are_those_of_the_papers(ranks, micro_batches):
    def idle(name, chunks):
        return make_schedule(name, ranks, chunks, micro_batches).idle_share()

    waits = ranks - 1
    assert idle("gpipe", 1) == idle("1f1b", 1) == pytest.approx(waits / (micro_batches + waits))
    assert idle("interleaved", 2) == pytest.approx(waits / (2 * micro_batches + waits))
    assert idle("zbv", 2) == pytest.approx(waits / (6 * micro_batches + waits))  # only the wait for the first forward
    assert most_held(make_schedule("1f1b", ranks, 1, micro_batches).actions[0], Kind.BACKWARD) == ranks
    assert all(
        most_held(own, Kind.WEIGHTS) <= 2 * ranks for own in make_schedule("zbv", ranks, 2, micro_batches).actions
    )
