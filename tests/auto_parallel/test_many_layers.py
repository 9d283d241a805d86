"""The work of planning and balancing grows no faster than the layers. It is counted in calls, not timed."""

import cProfile
import pstats

import pytest

from hyper_parallel.auto_parallel.sapp_ppb import Block, Option, Room, balance
from hyper_parallel.blueprint import plan_for
from hyper_parallel.config import load_config
from tests.support.runs import run_command


def calls_in(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def test_planning_takes_no_more_work_for_a_late_layer_than_for_an_early_one(saved_models):
    def calls(layers):
        settings = [f"model.path={saved_models / 'llama'}", f"model.overrides.num_hidden_layers={layers}"]
        return calls_in(lambda: plan_for(load_config(None, [*settings, "parallel={tp: 2, sp: true}"]), 2))

    _, few, more, most = map(calls, (2, 4, 16, 28))
    assert most - more <= 1.03 * (more - few)


def test_balancing_ten_times_the_blocks_takes_about_ten_times_the_work():
    def calls(count):
        blocks = [Block(1, (Option(3, 10), Option(4, 1)))] * count
        return calls_in(lambda: balance(blocks, [Room(3 * count, 4 - stage) for stage in range(4)]))

    assert calls(400) <= 15 * calls(40)


@pytest.mark.one_case_in(3)
def test_800_layers_are_planned(saved_models):
    done = run_command("plan", f"model.path={saved_models / 'qwen3'}", "model.overrides.num_hidden_layers=800")
    assert (done.returncode, "model.layers.{0-799}.mlp.up_proj.weight" in done.stdout) == (0, True), done.stderr
