"""Ranks that raise, die or hang, with no launcher to clean up after them."""

import _thread
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.checkpoint import save
from hyper_parallel.launch.hangs import name_ranks, place_of_threads
from hyper_parallel.trainer.run import train
from hyper_parallel.trainer.state import lock
from tests.fault_run import FaultRun
from tests.support.forked import forked_ranks, wait_until
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, names_in, outcome_of, saved_steps, settings, write_records

NO_TRAINING = ["model.path=none"]


@pytest.mark.one_case_in(2)
def test_a_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    FaultRun(tmp_path, seed=0).go_on_until(kills=5)


def one_raises(_config):
    if dist.get_rank() == 1:
        raise KeyError("the first cause")
    dist.barrier()


def one_dies(_config):
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 1:
        dist.barrier()
    time.sleep(1000)  # as in a collective of NCCL's, which does not notice


def one_dawdles_and_one_freezes(_config):
    dist.barrier()
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    while dist.get_rank() == 3:
        time.sleep(0.01)
    dist.barrier()


def all_stand_still(_config):
    time.sleep(1000)


def all_are_slow_but_moving(config):
    for _ in range(round(config.parallel.timeout_s) + 2):
        time.sleep(1)
        dist.barrier()


def test_the_user_reads_the_first_exception_once():
    with forked_ranks(3, NO_TRAINING, f"{__name__}:one_raises") as ranks:
        assert ranks.wait() == [1, 1, 1]
        (cause,) = ranks.shown()
    assert cause.startswith("Rank 1 failed")
    assert "in one_raises" in cause
    assert cause.endswith("KeyError: 'the first cause'")


def test_a_death_ends_ranks_that_no_collective_would_tell():
    with forked_ranks(3, NO_TRAINING, f"{__name__}:one_dies") as ranks:
        assert ranks.wait() == [1, 1, -signal.SIGKILL]
        assert [cause[:11] for cause in ranks.shown()] == ["Rank 2 died"]


def test_a_hang_says_which_ranks_waited_in_what():
    with forked_ranks(4, [*NO_TRAINING, "parallel.timeout_s=5"], f"{__name__}:one_dawdles_and_one_freezes") as ranks:
        assert ranks.wait([0, 1, 3]) == [1, 1, 1]
        (cause,) = ranks.shown()
    expected = [
        "parallel.timeout_s=5",
        "Ranks 0-1 waited in barrier",
        "Rank 2 did not answer",
        "Rank 3 was busy in one_",
    ]
    assert all(part in line for part, line in zip(expected, cause.splitlines(), strict=True)), cause


def test_a_hang_is_told_from_slow_work_without_the_backends_timeout():
    overrides = [*NO_TRAINING, "parallel.timeout_s=4"]
    with (
        forked_ranks(2, overrides, f"{__name__}:all_stand_still") as still,
        forked_ranks(2, overrides, f"{__name__}:all_are_slow_but_moving") as slow,
    ):
        assert (still.wait(), slow.wait()) == ([1, 1], [0, 0])
        assert "Ranks 0-1 waited in all_stand_still" in still.shown()[0]


def one_waits_for_the_other(config):
    dist.barrier()
    Path(config.output.dir, f"{dist.get_rank()}.ready").touch()
    if dist.get_rank():
        wait_until(Path(config.output.dir, "go").exists)
    dist.barrier()


def test_a_pause_of_the_whole_job_is_no_hang(tmp_path):
    overrides = [*NO_TRAINING, "parallel.timeout_s=5", f"output.dir={tmp_path}"]
    with forked_ranks(2, overrides, f"{__name__}:one_waits_for_the_other") as ranks:
        wait_until(lambda: len(list(tmp_path.glob("*.ready"))) == 2 or not ranks.is_running)
        for sent, seconds in ((0, 0.6), (signal.SIGSTOP, 5.5), (signal.SIGCONT, 0.6)):
            for process in ranks.processes:
                os.kill(process.pid, sent)
            time.sleep(seconds)
        (tmp_path / "go").touch()
        assert (ranks.wait(), ranks.shown()) == ([0, 0], [])


def stuck_in_backward(_gradient):
    time.sleep(1000)


def all_wait_for_other_threads(_config):
    """Autograd's thread for a card is not one of `threading`'s either."""
    ThreadPoolExecutor(thread_name_prefix="idle").submit(int)
    threading.Thread(target=all_stand_still, args=[None], name=f"writer-{dist.get_rank()}", daemon=True).start()
    _thread.start_new_thread(stuck_in_backward, (None,))
    time.sleep(1000)


def test_a_hang_shows_every_thread_that_is_at_work():
    with forked_ranks(2, [*NO_TRAINING, "parallel.timeout_s=4"], f"{__name__}:all_wait_for_other_threads") as ranks:
        assert ranks.wait() == [1, 1]
        (cause,) = ranks.shown()
    assert [line.partition(" (")[0] for line in cause.splitlines()[1:]] == [
        "  Ranks 0-1 waited in all_wait_for_other_threads",
        "    a thread of torch's was in stuck_in_backward",
        "    the thread 'writer' was in all_stand_still",
    ]


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_the_place_of_a_cards_backward_is_found():
    places, weight = [], torch.ones(1, device="cuda", requires_grad=True)
    weight.register_hook(lambda _: places.append(place_of_threads("waited")))
    (2 * weight).sum().backward()
    assert places[0].startswith("waited in _engine_run_backward")
    assert re.search(r"a thread of torch's was in .*place_of_threads", places[0]), places


def test_ranks_are_named_in_runs():
    assert (name_ranks([3]), name_ranks([0, 1, 2, 5, 7, 8])) == ("Rank 3", "Ranks 0-2, 5, 7-8")


def test_a_signal_before_training_ends_all_ranks_at_once():
    with forked_ranks(2, NO_TRAINING, f"{__name__}:all_stand_still") as ranks:
        ranks.wait_until_met()
        os.kill(ranks.processes[1].pid, signal.SIGUSR1)
        assert (ranks.wait(), ranks.shown()) == ([75, 75], ["Stopped by SIGUSR1, with nothing to save."])


@pytest.fixture
def overrides(saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    return settings(saved_models / "llama", tmp_path)


def train_and_die_saving_step_11(config):
    def write_parts(draft, parts, rank, write=save._write_parts):
        receipt = write(draft, parts, rank)
        if rank == 1 and ".step-11." in draft.name:
            os._exit(1)
        return receipt

    with mock.patch.object(save, "_write_parts", write_parts):
        train(config)


def test_a_half_written_checkpoint_is_not_used_and_costs_no_good_one(overrides, tmp_path):
    overrides += ["train.steps=12", "output.save_every=1", "output.keep=1"]
    with forked_ranks(2, overrides, f"{__name__}:train_and_die_saving_step_11") as ranks:
        assert ranks.wait() == [1, 1]
    before = metrics_of(tmp_path)
    assert saved_steps(tmp_path) == [10]
    (error, heard), _ = run_on_ranks(2, outcome_of, overrides=overrides)
    assert (error, heard) == (None, ["The checkpoint step-11 was never completed, so it is not used."])
    after = metrics_of(tmp_path)
    assert (after[:10], after[10]["loss"], len(after)) == (before[:10], before[10]["loss"], 12)
    assert names_in(tmp_path / "run/checkpoints") == ["step-12"]


def impatient_outcome_of(overrides):
    with mock.patch.object(lock, "_PATIENCE_S", 0):
        return outcome_of(overrides)[0]


def train_with_a_stuck_disk(config):
    with mock.patch.object(save, "_write_parts", lambda *_: time.sleep(1000)):
        train(config)


def test_a_second_run_is_kept_out_until_the_first_is_aborted(overrides, tmp_path):
    with forked_ranks(2, [*overrides, "train.steps=1000000"], f"{__name__}:train_with_a_stuck_disk") as ranks:
        wait_until((tmp_path / "run/config.yaml").exists)
        (refusal,) = run_on_ranks(1, impatient_outcome_of, overrides=[*overrides, "output.resume=never"])
        assert f"Another run, process {ranks.processes[0].pid} on" in str(refusal)
        wait_until((tmp_path / "run/metrics.jsonl").read_text)
        with suppress(ProcessLookupError):
            wait_until(lambda: os.kill(ranks.processes[0].pid, signal.SIGINT), 60, 0.4)
        assert ranks.wait() == [130, 130]
    assert run_on_ranks(1, impatient_outcome_of, overrides=[*overrides, "train.steps=1"]) == [None]
