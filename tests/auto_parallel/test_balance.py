"""Pipeline balancing, against trying everything."""

import math
import random
from itertools import accumulate, pairwise, product

import pytest

from hyper_parallel.auto_parallel.sapp_ppb import Block, Option, Room, balance


def stage_seconds(blocks, rooms, counts, options):
    times = []
    for room, (start, end) in zip(rooms, pairwise(accumulate(counts, initial=0)), strict=True):
        own = [
            (block, block.options[option]) for block, option in zip(blocks[start:end], options[start:end], strict=True)
        ]
        held = sum(block.resident + room.in_flight * option.kept for block, option in own)
        fits = held <= room.free and end - start >= room.fewest_blocks
        times.append(room.seconds + sum(option.seconds for _, option in own) if fits else math.inf)
    return times


def random_case(seed):
    draw = random.Random(seed)

    def block():
        time, kept = draw.randint(4, 9), draw.randint(6, 12)
        options = (Option(time, kept), Option(time + draw.randint(1, 2), kept // 2), Option(time + 3, 1))
        return Block(draw.randint(1, 6), options)

    kinds, stages = [block(), block()], draw.randint(1, 3)
    ends = {0: draw.randint(0, 3), stages - 1: draw.randint(0, 15)}
    rooms = [Room(draw.randint(10, 60), stages - s, ends.get(s, 0), int(s not in ends)) for s in range(stages)]
    return [draw.choice(kinds) for _ in range(draw.randint(stages, 5))], rooms


def test_it_finds_what_brute_force_finds():
    outcomes = set()
    for seed in range(150):
        blocks, rooms = random_case(seed)
        cuts = [c for c in product(range(len(blocks) + 1), repeat=len(rooms)) if sum(c) == len(blocks)]
        every = (stage_seconds(blocks, rooms, c, o) for c in cuts for o in product(range(3), repeat=len(blocks)))
        best = min((max(times), sum(times)) for times in every)
        found = balance(blocks, rooms)
        outcomes.add(found and any(found.options))
        if math.isinf(best[0]):
            assert found is None, seed
        else:
            times = stage_seconds(blocks, rooms, found.counts, found.options)
            assert (max(times), sum(times)) == best, seed
            assert list(found.seconds) == pytest.approx(times), seed
    assert outcomes == {None, False, True}


def test_given_stages_get_only_their_options_chosen():
    block = Block(0, (Option(3, 10), Option(4, 1)))
    found = balance([block] * 4, [Room(42, 2), Room(42, 1)], counts=(3, 1))
    assert (found.counts, found.options) == ((3, 1), (1, 0, 0, 0))
    assert balance([block] * 4, [Room(5, 2), Room(42, 1)], counts=(3, 1)) is None
