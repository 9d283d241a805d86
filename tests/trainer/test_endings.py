"""A run hands over no broken model, and does not lose a good one."""

import itertools
import resource
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.errors import RunError
from hyper_parallel.trainer import loop
from tests.support.models import tiny_model
from tests.support.ranks import run_on_ranks
from tests.support.runs import names_in, outcome_of, results_of, saved_steps
from tests.trainer.test_resume import Job


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.steps=3", "data.eval=0.1"], "held-out loss is nan|After the last step"),
        (["train.steps=1"], "After the last step"),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_broken_model_is_not_exported(family, overrides, cause, saved_models, tmp_path):
    job = Job(saved_models / family, tmp_path, "optimizer.lr=1e30", "output.save_every=1", *overrides)
    with pytest.raises(RunError, match=cause):
        raise job.attempt(2)
    assert (saved_steps(tmp_path), list(tmp_path.glob("run/model"))) == ([], [])


def outcome_with_a_ruinous_step(overrides, step):
    calls = itertools.count(1)
    with mock.patch.object(loop, "learning_rate", lambda *_: 1e30 if next(calls) == step else 1e-3):
        return outcome_of(overrides)[0]


def test_broken_checkpoints_do_not_replace_the_last_good_one(saved_models, tmp_path):
    job = Job(saved_models / "qwen3", tmp_path, "train.steps=9", "output.save_every=1", "output.keep=1")
    error, _ = run_on_ranks(2, outcome_with_a_ruinous_step, overrides=job.overrides, step=3)
    assert saved_steps(tmp_path) == [2]
    assert f"output.resume={job.checkpoints / 'step-2'}" in str(error)
    job.run(2, f"output.resume={job.checkpoints / 'step-2'}")
    assert all(torch.tensor(job.column("grad_norm")).isfinite())


def outcome_with_a_failing_export(overrides):
    def fail(*arguments):
        next(arguments[2])  # the other ranks are in the middle of it
        raise OSError(28, "No space left on device")

    with (
        mock.patch("hyper_parallel.checkpoint.huggingface.model_files.write_model_files", fail),
        mock.patch("hyper_parallel.checkpoint.huggingface.folder.write_file", fail),
    ):
        return outcome_of(overrides)[0]


@pytest.mark.parametrize("setting", ["parallel.pp=2", "model.lora.r=2", "output.save_every=2"])
@pytest.mark.one_case_in(2)
def test_after_a_failed_or_deleted_export_the_same_command_only_exports(setting, saved_models, tmp_path):
    unbroken, job = (Job(saved_models / "llama", tmp_path / name, "train.steps=3", setting) for name in "ab")
    expected = results_of(unbroken.run(2).folder)
    errors = run_on_ranks(2, outcome_with_a_failing_export, overrides=job.overrides)
    assert all("No space left" in str(error) and "only exports again" in str(error) for error in errors)
    for _ in range(2):
        assert (job.run(2).rows, results_of(job.folder)) == (([], []), expected)
        shutil.rmtree(job.folder / "run/model")
    assert export_checkpoint(job.folder / "run", tmp_path / "export").name in ("last-weights", "step-3")


@pytest.mark.parametrize(("setting", "dtype"), [("bf16", torch.bfloat16), ("source", torch.float32)])
def test_an_export_that_overflows_is_repeated_in_another_type(setting, dtype, tmp_path):
    model = tiny_model("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e5
    model.save_pretrained(tmp_path / "source")
    job = Job(tmp_path / "source", tmp_path, "train.steps=1")
    assert "not finite" in str(job.attempt(1, "output.export_dtype=fp16"))
    for _ in range(2):
        assert job.run(1, f"output.export_dtype={setting}").rows == ([],)
    assert {each.dtype for each in load_file(tmp_path / "run/model/model.safetensors").values()} == {dtype}
    assert f"finished with output.export_dtype={setting}" in job.refusal("output.export_dtype=fp16")


def test_a_deleted_export_with_no_weights_behind_it_is_not_called_finished(saved_models, tmp_path):
    job = Job(saved_models / "llama", tmp_path, "train.steps=1", "output.save_minutes=null").run(1)
    shutil.rmtree(tmp_path / "run/model")
    assert "model is gone" in job.refusal()


def test_a_new_run_does_not_export_the_weights_of_the_one_before(saved_models, tmp_path):
    job = Job(saved_models / "llama", tmp_path, "train.steps=2").run(1)
    job.run(1, "output.resume=never", stop_after=1)
    assert "last-weights" not in names_in(tmp_path / "run")


def outcome_with_small_files(overrides):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        return outcome_of(overrides)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_limit_on_files_that_the_export_would_meet_is_refused_before_training(saved_models, tmp_path):
    (error,) = run_on_ranks(1, outcome_with_small_files, overrides=Job(saved_models / "llama", tmp_path).overrides)
    assert "`ulimit -f` allows files of 20,000 bytes" in str(error)
    assert not (tmp_path / "run/metrics.jsonl").exists()
