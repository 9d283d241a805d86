import random
from collections import Counter

import pytest

from hyper_parallel.data import StepOrder


def epoch(order, number):
    steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
    assert {order.epoch_of(step) for step in steps} == {number}
    return [row for step in steps for row in order.rows_of(step)]


def test_without_shuffling_steps_follow_the_file_and_the_last_takes_what_is_left():
    order = StepOrder(rows=5, global_batch=2, shuffle=False, seed=0)
    assert [order.rows_of(step) for step in range(4)] == [[0, 1], [2, 3], [4], [0, 1]]


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 16, 17, 255])
def test_each_epoch_visits_each_row_once_in_an_order_that_the_batch_does_not_change(rows):
    rng = random.Random(rows)
    seed, number = rng.randrange(1000), rng.randrange(1000)
    first, second = (
        epoch(StepOrder(rows=rows, global_batch=rng.randint(1, 20), shuffle=True, seed=seed), number) for _ in range(2)
    )
    assert first == second
    assert sorted(first) == list(range(rows))


def test_seeds_and_epochs_give_other_orders():
    orders = [StepOrder(rows=50, global_batch=8, shuffle=True, seed=seed) for seed in (0, 1)]
    assert len({tuple(epoch(order, number)) for order in orders for number in (0, 1)}) == 4


def test_every_row_is_as_likely_to_come_first():
    order = StepOrder(rows=10, global_batch=1, shuffle=True, seed=0)
    counts = Counter(order.rows_of(number * 10)[0] for number in range(2000))
    assert all(150 < counts[row] < 250 for row in range(10))


def test_a_late_step_of_a_huge_set_needs_no_replay():
    rows = StepOrder(rows=10**12, global_batch=8, shuffle=True, seed=0).rows_of(10**13)
    assert len(set(rows)) == 8
    assert all(0 <= row < 10**12 for row in rows)
