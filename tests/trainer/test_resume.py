"""Runs that are stopped and started again, against runs that are not."""

import itertools
import os
import shutil
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hyper_parallel import clip_grad_norm_
from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError, DamagedCheckpointError, RunError, RunStopped
from hyper_parallel.trainer import loop
from tests.support.models import tiny_model
from tests.support.parity import assert_same_weights
from tests.support.ranks import run_on_ranks
from tests.support.runs import (
    RECORDS,
    metrics_of,
    names_in,
    outcome_of,
    results_of,
    saved_steps,
    settings,
    write_records,
)

PIPELINE = ["parallel.pp=2", "parallel.zero=1"]


def run_until(overrides, stop_after, sent):
    """The last rank gets a signal in that step. Also returns the tokens of the rows that this rank trained on."""
    train_step, rows = loop.TrainingLoop.train_step, []

    def signalled_step(self):
        if self.step + 1 == stop_after and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), sent)
        return train_step(self)

    def take_step(model, optimizers, batches, *others, take_step=loop.take_step, **frozen):
        for batch in batches:
            pairs = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
            rows.extend(tuple(ids[is_real].tolist()) for ids, is_real in pairs)
        return take_step(model, optimizers, batches, *others, **frozen)

    with (
        mock.patch.object(loop.TrainingLoop, "train_step", signalled_step),
        mock.patch.object(loop, "take_step", take_step),
    ):
        return *outcome_of(overrides), rows


class Job:
    """A run's settings and folder."""

    def __init__(self, model, folder, *overrides):
        folder.mkdir(exist_ok=True)
        write_records(folder / "train.jsonl")
        self.folder, self.checkpoints = folder, folder / "run/checkpoints"
        self.overrides = settings(model, folder, "optimizer.lr=1e-2", *overrides)

    def attempt(self, ranks, *overrides, stop_after=None, sent=signal.SIGTERM):
        """The error, which every rank must have raised."""
        outcomes = run_on_ranks(
            ranks, run_until, overrides=[*self.overrides, *overrides], stop_after=stop_after, sent=sent
        )
        errors, heard, self.rows = zip(*outcomes, strict=True)
        assert len({repr(error) for error in errors}) == 1
        self.warnings = "\n".join(heard[0])
        return errors[0]

    def run(self, ranks, *overrides, stop_after=None, sent=signal.SIGTERM):
        error = self.attempt(ranks, *overrides, stop_after=stop_after, sent=sent)
        assert isinstance(error, RunStopped) if stop_after else error is None, error
        assert not stop_after or saved_steps(self.folder)[-1] == stop_after
        return self

    def refusal(self, *overrides):
        before = self.files()
        error = self.attempt(1, *overrides)
        assert (error.exit_code, self.files()) == (2, before)
        return str(error)

    def files(self):
        return {path: path.stat().st_mtime_ns for path in self.folder.glob("run/**/*")}

    def column(self, key):
        return [line[key] for line in metrics_of(self.folder)]


@pytest.fixture
def jobs(saved_models, tmp_path):
    def jobs(*overrides, model="llama"):
        return [Job(saved_models / model, tmp_path / name, *overrides) for name in ("unbroken", "broken")]

    return jobs


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt2", ["model.overrides={resid_pdrop: 0.3, attn_pdrop: 0.3}", "data.eval=0.1", "train.eval_every=2"]),
        ("llama", ["model.overrides.attention_dropout=0.3", "parallel.tp=2", "optimizer.name=muon"]),
        ("qwen3", ["model.lora={r: 2, dropout: 0.3}", "train.precision=bf16-mixed"]),
        ("llama", ["model.overrides.attention_dropout=0.3", "parallel.pp=2", "train.clip_norm=0.1"]),
        ("qwen2_moe", ["parallel.ep=2", "memory.recompute=full"]),
        (
            "gpt2",
            ["model.init=random", "optimizer.name=sgd", "data.streaming=true", "data.seq_len=24", "train.steps=7"],
        ),
    ],
)
@pytest.mark.one_case_in(6)
def test_on_the_same_layout_every_bit_is_the_same(family, overrides, jobs):
    unbroken, broken = jobs("data.shuffle=true", "train={global_batch: 4, epochs: 2}", *overrides, model=family)
    unbroken.run(2)
    epoch_end = unbroken.column("epoch").count(1)
    stops = [(1, signal.SIGTERM), (2, signal.SIGUSR1), (epoch_end, signal.SIGINT)]
    for step, sent in stops if "data.eval=0.1" in overrides else stops[1:2]:
        broken.run(2, stop_after=step, sent=sent)
    assert results_of(broken.run(2).folder) == results_of(unbroken.folder)


def test_on_other_layouts_no_row_is_repeated_or_skipped(jobs):
    unbroken, broken = jobs("data.shuffle=true", "train={epochs: 3, micro_batch: 3}", "optimizer.warmup_steps=2")
    unbroken.run(1, "train.global_batch=12")
    seen = []
    for ranks, layout, step in ((4, [], 1), (2, [], 2), (3, [], 3), (4, ["parallel.tp=2"], 4), (4, PIPELINE, None)):
        broken.run(ranks, *layout, stop_after=step)
        data_ranks = broken.rows[:2] if layout == PIPELINE else broken.rows[:: 2 if layout else 1]
        seen += [row for rows in data_ranks for row in rows]
    assert sorted(seen) == sorted(unbroken.rows[0])
    assert len(seen) == 3 * len(RECORDS)
    for key in ("step", "loss", "grad_norm", "lr", "tokens_seen"):
        assert broken.column(key) == pytest.approx(unbroken.column(key), rel=1e-4)
    assert_same_weights(*(AutoModelForCausalLM.from_pretrained(job.folder / "run/model") for job in (broken, unbroken)))
    assert load_config(broken.folder / "run/config.yaml", []).train.global_batch == 12


@pytest.mark.parametrize(("precision", "moves"), [("bf16-mixed", True), ("bf16", False)])
@pytest.mark.one_case_in(2)
def test_small_updates_add_up_in_the_fp32_masters_and_survive_a_resume(precision, moves, tmp_path):
    start = tiny_model("llama").bfloat16()
    start.save_pretrained(tmp_path / "bf16")
    overrides = ["optimizer={lr: 1e-6, schedule: constant}", "train.steps=50", f"train.precision={precision}"]
    job = Job(tmp_path / "bf16", tmp_path, *overrides, "output.export_dtype=fp32")
    write_records(tmp_path / "train.jsonl", RECORDS[:2])
    job.run(2, stop_after=25).run(2)
    moved = load_file(tmp_path / "run/model/model.safetensors")["model.norm.weight"] - start.model.norm.weight
    assert moved.abs().median().item() == pytest.approx(50e-6 * moves, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], []),
        (["output.save_every=3"], [6, 7]),
        (["output.save_every=1", "output.keep=1", "output.keep_every=3"], [3, 6, 7]),
        (["output.keep_every=2", "output.keep=1"], [2, 4, 6]),
        (["output.save_minutes=1e-9", "output.keep=3"], [4, 5, 6]),
    ],
)
@pytest.mark.one_case_in(2)
def test_which_steps_are_saved_and_kept(overrides, expected, jobs):
    job, _ = jobs("train.steps=7", *overrides)
    assert saved_steps(job.run(2).folder) == expected


def test_max_minutes_saves_and_stops_until_the_last_step(jobs):
    job, _ = jobs("train={steps: 2, max_minutes: 1e-9}")
    assert "train.max_minutes" in str(job.attempt(2))
    assert (saved_steps(job.folder), job.column("step")) == ([1], [1])
    assert job.run(2).column("step") == [1, 2]
    assert (job.folder / "run/model").exists()


@pytest.mark.parametrize("export", [True, False])
def test_a_finished_run_is_left_as_it_is(export, jobs):
    job, _ = jobs("train.steps=2", f"output.export={export}")
    before = job.run(2).files()
    assert job.run(3).files() == before
    assert "hyper-parallel export" in job.refusal("output.export=true", "output.export_dtype=fp16")


def test_a_changed_run_is_refused_with_the_difference(jobs, tmp_path):
    job, _ = jobs("train.steps=4")
    job.run(2, stop_after=2)
    other = tiny_model("llama")
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    for override, shown in {
        f"model.path={tmp_path / 'other'}": "model.path was",
        "model.overrides.rms_norm_eps=0.1": 'model.overrides was {}, and is now {"rms_norm_eps": 0.1}',
        "model.lora.r=2": "model.lora was null",
        f"data.train={write_records(tmp_path / 'fewer.jsonl', RECORDS[1:])}": "data.train",
        "data.shuffle=true": "data.shuffle was false",
        "data.seq_len=100": "data.seq_len was 2048, and is now 100",
        "optimizer.lr=0.5": "optimizer.lr was 0.01, and is now 0.5",
        "train.global_batch=3": "train.global_batch was 2, and is now 3",
        "train.steps=5": "train.steps was 4, and is now 5",
        "train.seed=1": "train.seed was 0, and is now 1",
    }.items():
        message = job.refusal(override)
        assert shown in message
        assert f"output.resume={job.checkpoints / 'step-2'}" in message
    assert "another model" in job.refusal(f"model.path={tmp_path / 'other'}", f"output.resume={job.checkpoints}")
    assert "less than the 2" in job.refusal("train.steps=1", f"output.resume={job.checkpoints}")
    assert "holds no checkpoint" in job.refusal(f"output.resume={tmp_path / 'nowhere'}")


def test_files_may_move_between_a_stop_and_its_resume(jobs, saved_models, tmp_path):
    unbroken, broken = jobs("train.steps=3")
    broken.run(1, stop_after=1)
    shutil.copytree(broken.folder / "run", tmp_path / "elsewhere/run")
    moved = Job(shutil.copytree(saved_models / "llama", tmp_path / "copy"), tmp_path / "elsewhere", "train.steps=3")
    assert results_of(moved.run(1, "output.keep=5").folder) == results_of(unbroken.run(1).folder)
    assert len(moved.rows[0]) == 2


@pytest.mark.one_case_in(2)
def test_a_rollback_sets_later_steps_aside_and_survives_a_requeue(jobs):
    unbroken, broken = jobs("train.steps=7", "output.save_every=1", "output.keep=5", "optimizer.schedule=constant")
    for job, stops in ((unbroken, []), (broken, [4, 6])):
        spiked = job.run(2, stop_after=5).column("loss")
        rollback = [f"output.resume={job.checkpoints / 'step-2'}", "optimizer.lr=1e-3", "output.keep=1"]
        for step in (*stops, None):
            job.run(2, *rollback, stop_after=step)
    assert len(broken.rows[0]) == 1
    assert results_of(broken.folder) == results_of(unbroken.folder)
    assert broken.column("lr") == [1e-2] * 2 + [1e-3] * 5
    assert broken.column("loss")[:3] == spiked[:3]
    assert saved_steps(broken.folder) == [2, 7]
    assert names_in(broken.folder / "run/checkpoints.previous") == ["step-3", "step-4", "step-5"]
    assert (broken.folder / "run/metrics.previous.jsonl").read_text().count("\n") == 5
    before = broken.files()
    assert broken.run(2, *rollback).files() == before


def test_a_named_checkpoint_goes_on_with_other_data_batch_and_optimizer(jobs):
    first, annealed = jobs()
    first.run(2, "train.steps=3", "output.save_every=3")
    before = first.files()
    annealed.run(1, f"output.resume={first.folder / 'run'}", "train.global_batch=4", "optimizer.name=muon")
    assert annealed.column("step") == [4, 5]
    assert [list(row) for row in annealed.rows[0]] == [record["input_ids"] for record in RECORDS[6:]]

    write_records(annealed.folder / "train.jsonl", RECORDS[:4])
    annealed.run(1, f"output.resume={first.checkpoints / 'step-3'}")
    assert annealed.column("step") == [4, 5]
    assert [list(row) for row in annealed.rows[0]] == [record["input_ids"] for record in RECORDS[:4]]
    assert first.files() == before


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(jobs):
    unbroken, broken = jobs("train.steps=5", "output.save_every=1")
    broken.run(2, stop_after=3)
    os.truncate(broken.checkpoints / "step-3/optimizer-00001.safetensors", 1000)
    with (broken.folder / "run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "lo')
    assert "step-3/optimizer-00001.safetensors has 1,000 bytes" in broken.refusal(
        f"output.resume={broken.checkpoints}/step-3"
    )
    broken.run(2, stop_after=4)
    assert "step-3/optimizer-00001.safetensors has 1,000 bytes" in broken.warnings
    for step in (3, 4):
        (broken.checkpoints / f"step-{step}/manifest.json").rename(broken.folder / str(step))
    assert isinstance(broken.attempt(2), DamagedCheckpointError)
    (broken.folder / "3").rename(broken.checkpoints / "step-3/manifest.json")
    assert results_of(broken.run(2).folder) == results_of(unbroken.run(2).folder)


def test_never_starts_again_and_keeps_the_old_checkpoints_apart(jobs):
    job, _ = jobs("train.steps=5")
    job.run(1, stop_after=3).run(1, "output.resume=never", stop_after=1)
    assert (saved_steps(job.folder), names_in(job.folder / "run/checkpoints.previous")) == ([1], ["step-3"])


def outcome_with_bad_steps(overrides, bad_calls):
    """In those steps of this attempt, one value of one rank's gradient is NaN."""
    calls = itertools.count(1)

    def clip(parameters, max_norm, clip=clip_grad_norm_):
        parameters = list(parameters)
        if next(calls) in bad_calls and dist.get_rank() == 1:
            parameters[3].grad.to_local()[0] = torch.nan
        return clip(parameters, max_norm)

    with mock.patch("hyper_parallel.trainer.step.clip_grad_norm_", clip):
        return outcome_of(overrides)


def test_a_non_finite_step_is_skipped_on_all_ranks_and_three_end_the_run(jobs):
    job, _ = jobs("train.steps=7", "output.save_every=1", "output.keep=9")
    (error, heard), (other, _) = run_on_ranks(
        2, outcome_with_bad_steps, overrides=job.overrides, bad_calls=[2, 4, 5, 6]
    )
    assert all("3 steps in a row, up to step 6" in str(each) for each in (error, other))
    assert [message[:17] for message in heard] == [f"Step {step} is skipped" for step in (2, 4, 5)]
    assert [norm is None for norm in job.column("grad_norm")] == [False, True, False, True, True]
    assert saved_steps(job.folder) == [1, 2]  # no finite step has followed the others
    files = [Checkpoint(next(job.folder.glob(f"run/checkpoints*/step-{step}"))).manifest.files for step in range(1, 6)]
    for name in ("weights-00000.safetensors", "weights-00001.safetensors", "optimizer-00001.safetensors"):
        assert files[0][name] == files[1][name] != files[2][name] == files[4][name]


def test_tensorboard_goes_on_without_the_steps_that_were_lost(jobs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job, _ = jobs("train.steps=4", "output.save_every=2", "output.report_to=tensorboard")
    job.run(1, stop_after=3)
    shutil.rmtree(job.checkpoints / "step-3")
    logged = EventAccumulator(str(job.run(1).folder / "run/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in logged] == list(enumerate(job.column("loss"), 1))


def outcome_with(overrides, broken, error):
    with mock.patch(broken, side_effect=error) if dist.get_rank() == dist.get_world_size() - 1 else nullcontext():
        return outcome_of(overrides)[0]


def test_a_full_disk_on_one_rank_stops_all_and_loses_nothing(jobs):
    job, _ = jobs("train.steps=1000", "output.keep=1")
    job.run(2, stop_after=1)
    overrides = [*job.overrides, "output.save_every=5"]
    errors = run_on_ranks(2, outcome_with, overrides=overrides, broken="os.fsync", error=OSError(28, "No space left"))
    assert all(isinstance(error, RunError) and "rank 1" in str(error) and "No space" in str(error) for error in errors)
    assert names_in(job.checkpoints) == ["step-1"]


def test_hosts_that_do_not_share_the_folder_are_refused_before_training(jobs):
    job, _ = jobs()
    errors = run_on_ranks(2, outcome_with_own_folder, overrides=job.overrides, folder=job.folder)
    assert all(isinstance(error, ConfigError) and "Rank 1 cannot see" in str(error) for error in errors)


def outcome_with_own_folder(overrides, folder):
    return outcome_of([*overrides, f"output.dir={folder / str(dist.get_rank())}"])[0]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()])
def test_out_of_memory_names_the_settings_that_would_help(error, jobs):
    job, _ = jobs("train.micro_batch=4", "parallel.zero=2")
    broken = "hyper_parallel.trainer.step.forward_backward"
    (message,) = map(str, run_on_ranks(1, outcome_with, overrides=job.overrides, broken=broken, error=error))
    assert all(part in message for part in ("train.micro_batch=2", "parallel.zero=3", "memory.recompute=full"))
    assert "memory.loss" not in message
