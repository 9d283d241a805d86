"""Rows that are read a step ahead, and the choice of `train.compile=auto`."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from hyper_parallel.auto_parallel import local_run
from hyper_parallel.config import load_config
from hyper_parallel.data.batching.steps import Step
from hyper_parallel.errors import DataError
from hyper_parallel.trainer.prefetch import Ahead
from tests.distributed.test_compile import graphs_compiled_by
from tests.support.ranks import on_ranks
from tests.support.runs import metrics_of, settings, train_with, write_records


class BrokenAtThird:
    def __init__(self):
        self.position, self.has_read_second = 0, threading.Event()

    def __next__(self):
        if self.position == 2:
            raise DataError("line 3")
        self.position += 1
        if self.position == 2:
            self.has_read_second.set()
        return Step([self.position], 1)


def test_the_position_and_any_fault_belong_to_the_step_that_is_taken():
    steps = BrokenAtThird()
    ahead = Ahead(steps, list)
    assert ahead.take(is_last=False).micro_batches == [1]
    assert steps.has_read_second.wait(60)
    assert ahead.position == 1
    assert ahead.take(is_last=False).micro_batches == [2]
    with pytest.raises(DataError, match="line 3"):
        ahead.take(is_last=False)


@pytest.mark.parametrize(
    ("overrides", "pays"),
    [
        ("train.steps=1000", True),
        ("train.steps=100", False),
        ("train.steps=1000 train.max_minutes=5", False),
        ("train.steps=1000 parallel.timeout_s=60", False),
        ("train.steps=1000 parallel.pp=2", False),
        ("train.steps=1000 train.compile=false", False),
    ],
)
def test_compiling_has_to_pay_within_the_run(overrides, pays):
    config = load_config(None, ["model.path=m", "train.global_batch=2", "data.seq_len=100", *overrides.split()])
    forecast = local_run.Forecast(step_s=0.004, saved_by_compiling_s=0.001)
    assert forecast.compiling_pays(config, SimpleNamespace(training={})) == pays


@pytest.mark.parametrize(("cost_s", "graphs_compiled"), [(120, 0), (0, 1)])
@on_ranks(1)
def test_a_run_compiles_by_itself_if_the_estimate_says_so(cost_s, graphs_compiled, saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    with graphs_compiled_by() as graphs, mock.patch.object(local_run, "_COMPILING_S", cost_s):
        train_with(settings(saved_models / "llama", tmp_path, "train={steps: 4, micro_batch: 1}"))
    assert graphs.call_count == graphs_compiled
    assert len(metrics_of(tmp_path)) == 4
