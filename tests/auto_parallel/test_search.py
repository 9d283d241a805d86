"""Ranking strategies."""

from itertools import product

import pytest

from benchmarks.known_runs import model_folder
from hyper_parallel.auto_parallel import Estimator, estimate, search
from hyper_parallel.auto_parallel.sapp_nd.job import Job
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError


def config_of(*settings, model="llama-3.1-8b"):
    return load_config(None, [f"model.path={model_folder(model)}", "data.packing=false", *settings])


def test_candidates_fit_share_a_batch_and_are_what_estimate_says():
    settings = ["data.seq_len=4096", "memory.budget_gib=45", "parallel.cp=1"]
    candidates = search(config_of(*settings), 4, "a100", top=6).candidates
    assert len({tuple(each.overrides) for each in candidates}) == 6
    assert [each.step_s for each in candidates] == sorted(each.step_s for each in candidates)
    for each in candidates:
        assert {"train.global_batch=4", "parallel.cp=1"} <= set(each.overrides)
        again = estimate(config_of(*settings, *each.overrides), 4, "a100")
        assert (again.peak_gib, again.step_s) == pytest.approx((each.peak_gib, each.step_s))
        assert again.peak_gib < 0.92 * 45


def test_the_first_is_as_fast_as_any_that_trying_everything_finds():
    config = config_of("data.seq_len=4096", "train.global_batch=8", "parallel.cp=1", "memory.swap=none")
    estimator, times = Estimator(config, "h100"), []
    for tp, pp, zero, rows, schedule in product(
        (1, 2, 4), (1, 2, 4), (1, 2, 3), (1, 2), ("1f1b", "interleaved", "zbv")
    ):
        if tp * pp <= 4 and (pp > 1 or schedule == "1f1b"):
            keys = {"tp": tp, "sp": tp > 1, "pp": pp, "zero": zero, "pp_schedule": schedule}
            values = {f"parallel.{key}": value for key, value in keys.items()} | {"train.micro_batch": rows}
            placement = estimator.place(Job.of(estimator.config.with_values(values), estimator.device, 4))
            times += [placement.time.step_s] * placement.is_safe
    assert search(config, 4, "h100", top=1).candidates[0].step_s <= min(times) * 1.0001


def test_keys_that_are_set_stay():
    fixed = ["parallel.tp=2", "parallel.sp=false", "parallel.zero=3", "train.micro_batch=1", "parallel.pp=1"]
    candidates = search(config_of(*fixed, "memory.recompute=full"), 8).candidates
    assert len(candidates) > 1
    for each in candidates:
        assert set(fixed) <= set(each.overrides)
        assert not any(override.startswith("memory.recompute") for override in each.overrides)


def test_when_nothing_fits_it_says_how_many_devices_would():
    config = config_of("parallel.tp=1", "parallel.cp=1", model="llama-3.1-70b")
    ranking = search(config, 4)
    assert (ranking.candidates, ranking.devices_needed) == ([], 32)


def test_keys_that_no_strategy_can_keep_are_refused():
    with pytest.raises(ConfigError, match="multiple of 4 ranks"):
        search(config_of("parallel.tp=4"), 6)
    with pytest.raises(ConfigError, match="does not divide the 32 attention heads"):
        search(config_of("parallel.tp=3"), 6)
