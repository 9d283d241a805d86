"""`verify` and `train.check` with an objective of the user's."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from hyper_parallel.config import load_config
from hyper_parallel.data import IGNORE, Row
from hyper_parallel.errors import ObjectiveError, RunError
from hyper_parallel.models.heads.logprobs import _LinearLogprobs
from hyper_parallel.objectives import CrossEntropy
from hyper_parallel.verify import trial
from hyper_parallel.verify.rows import shortened
from hyper_parallel.verify.verdict import describe
from tests.support.ranks import on_ranks
from tests.support.runs import RECORDS, settings, write_records
from tests.verify.objectives import ByTask, Centred, Exploring, Mislabelled, Unreduced, ZLoss, named
from tests.verify.test_before_training import check_alone


def verdict_of(model, objective, *overrides, data=None, shrink=False, reward=lambda number: number % 3):
    usual = [f"model.path={model}"]
    if data:
        if dist.get_rank() == 0:
            records = [
                each | {"reward": reward(number), "weights": np.linspace(0.5, 2, len(each["input_ids"])).tolist()}
                for number, each in enumerate(RECORDS)
            ]
            write_records(data / "train.jsonl", records)
        dist.barrier()
        usual = settings(model, data, "data.seq_len=32")
    return trial.verify(load_config(None, [*usual, named(objective), *overrides]), shrink)


@contextmanager
def wrong_entropy_gradient(factor):
    real = _LinearLogprobs.backward
    wrong = staticmethod(lambda ctx, d_logprobs, d_entropy: real(ctx, d_logprobs, factor * d_entropy))
    with mock.patch.object(_LinearLogprobs, "backward", wrong):
        yield


@pytest.mark.parametrize(
    ("family", "objective", "overrides"),
    [
        ("llama", Centred, "data.packing=true"),
        ("gemma2", Centred, "parallel.tp=2 parallel.sp=true train.precision=bf16-mixed"),
        ("qwen2_moe", Centred, "parallel.ep=2 data.packing=true"),
        ("qwen3", Centred, "parallel.pp=2 data.packing=true"),
        ("llama", ZLoss, "parallel.cp=2 parallel.cp_mode=ring"),
    ],
)
@pytest.mark.parametrize("rows", ["real", "shortened", "made up"])
@pytest.mark.one_case_in(5)
@on_ranks(2)
def test_a_right_objective_passes(rows, family, objective, overrides, saved_models, tmp_path):
    options = {"data": None if rows == "made up" else tmp_path, "shrink": rows == "shortened"}
    if verdict := verdict_of(saved_models / family, objective, "train.micro_batch=2", *overrides.split(), **options):
        assert (verdict["ok"], verdict["stand_in"]) == (True, None), verdict
        assert set(verdict["metric_errors"]) == ({"best", "advantage"} if objective is Centred else set())
        assert verdict["tolerance"] == 1e-4


@on_ranks(1)
def test_a_wrong_entropy_gradient_is_found(saved_models):
    with wrong_entropy_gradient(1.1):
        verdict = verdict_of(saved_models / "llama", Exploring)
    assert not verdict["ok"]
    assert verdict["loss_error"] < 1e-4 < verdict["gradient_error"]


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
@on_ranks(1)
def test_the_check_before_training_finds_it_too_without_calling_the_objective(precision, saved_models):
    overrides = f"model.path={saved_models / 'llama'}", f"train.precision={precision}", named(Centred)
    with mock.patch.object(Centred, "loss", side_effect=AssertionError):
        check_alone(*overrides)
        with wrong_entropy_gradient(1.2), pytest.raises(RunError, match="check stopped the run"):
            check_alone(*overrides)


@on_ranks(1)
def test_a_wrong_metric_is_named(saved_models):
    def spoiled(model, batches, metrics, real=trial.forward_backward, **options):
        loss = real(model, batches, metrics, **options)
        metrics["entropy"] *= 1.001
        return loss

    with mock.patch.object(trial, "forward_backward", spoiled):
        verdict = verdict_of(saved_models / "llama", Exploring)
    assert (verdict["ok"], verdict["wrong_metrics"]) == (False, ["entropy"])
    assert "The metric entropy is off by 1.0e-03" in describe(verdict)


@on_ranks(1)
def test_an_objective_that_only_claims_to_be_separable_fails(saved_models):
    assert not verdict_of(saved_models / "llama", Mislabelled, "data.packing=true")["ok"]


@on_ranks(1)
def test_the_formula_of_the_cross_entropy_is_not_shared(saved_models):
    with mock.patch.object(CrossEntropy, "counts", lambda _, batch: {"tokens": batch.tokens}):
        assert not trial.verify(load_config(None, [f"model.path={saved_models / 'llama'}"]))["ok"]


@on_ranks(1)
def test_rows_that_do_not_suit_the_objective_get_a_stand_in(saved_models, tmp_path):
    made_up = verdict_of(saved_models / "llama", ByTask)
    idle = verdict_of(saved_models / "llama", ByTask, data=tmp_path, reward=lambda _: 0)
    assert all(each["ok"] and each["has_gradient"] for each in (made_up, idle))
    assert "IndexError" in made_up["stand_in"]
    assert "no finite gradient other than zero" in idle["stand_in"]


@on_ranks(1)
def test_a_wrong_objective_gets_the_steps_own_error(saved_models):
    with pytest.raises(ObjectiveError, match="must return a scalar"):
        verdict_of(saved_models / "llama", Unreduced)


@pytest.mark.parametrize(
    ("keeps_documents", "kept", "positions", "rewards"),
    [
        (False, [*range(24, 40)], [*range(6), *range(10)], [8, 9]),
        (True, [*range(2, 10), *range(22, 30), *range(32, 40)], [*range(8)] * 3, [7, 8, 9]),
    ],
)
def test_fields_are_cut_with_their_tokens(keeps_documents, kept, positions, rewards):
    ids, all_positions = np.arange(40), np.concatenate([np.arange(length) for length in (10, 20, 10)])
    labels = np.where(np.roll(all_positions, -1) == 0, IGNORE, ids + 1)
    row = Row(ids, labels, all_positions, {"weights": ids / 2}, {"reward": np.array([7, 8, 9])})
    short = shortened(row, 16, np.arange(100), keeps_documents)
    assert (short.input_ids.tolist(), short.position_ids.tolist()) == (kept, positions)
    assert short.shift_labels.tolist() == labels[kept].tolist()
    assert (2 * short.token_fields["weights"]).tolist() == kept
    assert short.document_fields["reward"].tolist() == rewards


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "deepseek_v3", "gpt2", "mamba"])
@pytest.mark.parametrize("objective", [Centred, ZLoss])
@pytest.mark.one_case_in(10)
@on_ranks(1)
def test_the_check_before_training_takes_no_rounding_for_a_fault(objective, family, saved_models):
    check_alone(f"model.path={saved_models / family}", "train.precision=bf16", "data.packing=true", named(objective))


@pytest.mark.one_case_in(2)
@on_ranks(1, device="cuda")
def test_it_is_verified_on_a_card(saved_models):
    verdict = verdict_of(saved_models / "llama", Centred, "data.packing=true", "train.precision=bf16-mixed")
    assert (verdict["ok"], verdict["stand_in"]) == (True, None), verdict
