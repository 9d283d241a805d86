"""`train.check`."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import GPTNeoXConfig, LlamaConfig, Qwen2Config, Qwen3MoeConfig

from hyper_parallel.blueprint import resolve_auto
from hyper_parallel.codegen.bundle import generate
from hyper_parallel.config import load_config
from hyper_parallel.core.fully_shard.shared_gradients import SharedGradients
from hyper_parallel.core.kernels import attention, verdicts
from hyper_parallel.distributed.kernels import head_widths
from hyper_parallel.errors import ConfigError, RunError
from hyper_parallel.models.building.build import load_model_config
from hyper_parallel.models.building.shrink import default_config, shrink_config
from hyper_parallel.platform import get_platform
from hyper_parallel.verify import machine, preflight, rows, trial
from hyper_parallel.verify.rows import dealt_rows
from hyper_parallel.verify.trial import Trial
from tests.support.kernels import checked_anew
from tests.support.models import tiny_config
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, outcome_of, results_of, settings, write_records


@contextmanager
def comparisons(folder):
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")),
        mock.patch.object(Trial, "compare", autospec=True, side_effect=Trial.compare) as compare,
    ):
        yield compare


def checked_run(overrides, folder):
    """Its error, its warnings, and how many comparisons it made."""
    with comparisons(folder) as compare:
        return *outcome_of(overrides), compare.call_count


@pytest.fixture
def job(saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    return lambda family, *more: settings(saved_models / family, tmp_path, "train.steps=2", *more)


@pytest.mark.parametrize(
    "overrides",
    [
        "llama parallel.tp=2 model.overrides.attention_dropout=0.2 model.lora.dropout=0.2",
        "qwen2_moe parallel.ep=2 train.precision=bf16-mixed data.packing=true train.micro_batch=4",
        "qwen3 parallel.pp=2 parallel.pp_schedule=zbv model.init=random model.overrides.num_hidden_layers=6 "
        "memory.recompute=[full,full,none,none,selective,none]",
    ],
)
@pytest.mark.one_case_in(6)
def test_it_does_not_change_the_run(overrides, job, tmp_path):
    results = []
    for check in ("false", "true"):
        arguments = job(*overrides.split(), "data.shuffle=true", f"train.check={check}")
        for error, _, count in run_on_ranks(2, checked_run, overrides=arguments, folder=tmp_path):
            assert (error, count) == (None, check == "true")
        results.append(results_of(tmp_path))
        shutil.rmtree(tmp_path / "run")
    assert results[0] == results[1]


def test_a_pass_counts_for_its_machine_and_plan_alone(job, tmp_path):
    def counts(*more, function=checked_run):
        overrides = job("llama", "train.check=true", "output.resume=never", *more)
        return run_on_ranks(1, function, overrides=overrides, folder=tmp_path)[0][::2]

    assert counts("train.check=auto") == (None, 0)
    assert counts() == (None, 1)
    assert counts("optimizer.lr=0.1", "train.seed=3") == (None, 0)
    assert counts("memory.recompute=full") == (None, 1)
    assert counts(function=run_elsewhere) == (None, 1)


def run_elsewhere(overrides, folder):
    with mock.patch.object(machine, "device_name", return_value="another card"):
        return checked_run(overrides, folder)


def run_with_a_forgotten_sum(overrides, folder):
    with mock.patch.object(SharedGradients, "sum"):
        return checked_run(overrides, folder)[0]


def test_a_mismatch_stops_every_rank_before_the_first_step(job, tmp_path):
    overrides = job("qwen3", "parallel.tp=2", "train.precision=bf16-mixed", "train.check=true")
    for error in run_on_ranks(2, run_with_a_forgotten_sum, overrides=overrides, folder=tmp_path):
        assert isinstance(error, RunError)
        assert all(part in str(error) for part in ("_norm.weight", "hyper-parallel doctor", "train.check=false"))
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert not (tmp_path / "cache/hyper-parallel/checks").exists()


def run_with_a_wrong_kernel(overrides, folder):
    """It goes wrong only after it has matched its twin, as one might for the sizes of a real model."""
    real, (error, _, count) = torch.ops.aten._flash_attention_backward, checked_run(overrides, folder)

    def wrong(*arguments, **options):
        queries, keys, values = real(*arguments, **options)
        return queries, 1.1 * keys, values

    with mock.patch("torch.ops.aten._flash_attention_backward", wrong):
        return error, count, checked_run([*overrides, "output.resume=never"], folder / "another cache")[0]


@pytest.mark.cuda(cards=2)
@pytest.mark.one_case_in(2)
def test_auto_checks_on_cards_and_finds_a_fast_kernel_that_is_a_tenth_off(job, tmp_path):
    overrides = job("qwen3", "data.packing=true", "data.seq_len=32", "train.steps=1")
    for *sound, error in run_on_ranks(2, run_with_a_wrong_kernel, device="cuda", overrides=overrides, folder=tmp_path):
        assert sound == [None, 1]
        assert re.search(r"train.check stopped the run.*self_attn.k_", str(error))


def test_a_layout_that_names_a_late_block_cannot_be_shrunk(job, tmp_path):
    late = "parallel.plan_overrides={model.layers.3.mlp: {params: {down_proj.weight: {tp: Replicate}}}}"
    overrides = job("llama", "model.init=random", "model.overrides.num_hidden_layers=4", "parallel.tp=2", late)
    for error, _, _ in run_on_ranks(2, checked_run, overrides=[*overrides, "train.check=true"], folder=tmp_path):
        assert isinstance(error, ConfigError)
        assert all(part in str(error) for part in ("cannot be shrunk", "model.layers.3.mlp", "train.check=false"))


def test_a_stored_run_and_its_bundle_go_on_with_the_check(job, tmp_path):
    overrides = job("llama", "parallel.tp=2", "train.precision=fp32")
    generate(load_config(None, [*overrides, "train.check=false"]), 2, str(tmp_path / "bundle"))
    overrides += [f"model.generated={tmp_path / 'bundle'}"]
    stopped = [*overrides, "train.check=false", "train.max_minutes=1e-9"]
    assert run_on_ranks(2, checked_run, overrides=stopped, folder=tmp_path)[0][0].exit_code == 75
    first = metrics_of(tmp_path)
    assert run_on_ranks(2, checked_run, overrides=[*overrides, "train.check=true"], folder=tmp_path)[0][::2] == (
        None,
        1,
    )
    assert (len(first), metrics_of(tmp_path)[:-1]) == (1, first)


def test_the_stock_model_runs_few_rows_for_many_ranks():
    config = load_config(None, ["model.path=m", "parallel={dp_shard: 512, pp: 2}", "train.precision=bf16-mixed"])
    dealt = dealt_rows(config, range(100))
    assert (len(dealt), len(set(dealt))) == (1025, 7)


@pytest.mark.parametrize("ep", [2, 8, 16, 32, 128])
def test_a_shrunk_models_experts_suit_the_runs_own_ranks(ep):
    assert shrink_config(Qwen3MoeConfig(num_experts=128), ep=ep).num_experts == min(128, max(16, 2 * ep))


@on_ranks(2)
def test_rows_that_repeat_weigh_as_often(saved_models):
    config = load_config(None, [f"model.path={saved_models / 'mixtral'}", "parallel.dp_shard=2"])
    first, second, *_ = dealt_rows(config, range(3, 60))
    found = Trial.of(config, load_model_config(config.model)).compare([first, first, second, first], "fp32")
    assert found["ok"], (dist.get_rank(), found)


def check_alone(*overrides):
    config = load_config(
        None, ["model.init=random", "train.check=true", "memory={recompute: none, swap: none}", *overrides]
    )
    with mock.patch.object(preflight, "_record_of", return_value=Path(os.devnull, "none")):
        preflight.check_before_training(resolve_auto(config, get_platform()), None)


@on_ranks(4)
def test_the_stock_model_follows_the_experts_of_a_new_row_behind_a_repeated_one(saved_models):
    config = load_config(
        None,
        [
            f"model.path={saved_models / 'mixtral'}",
            "parallel.dp_shard=4",
            "train.micro_batch=2",
            "train.precision=bf16",
        ],
    )
    with mock.patch.object(rows, "_MOST_SUMMED_IN_BF16", 7):
        dealt = dealt_rows(config, range(3, 60))
    assert dealt[3::4] == [dealt[0], dealt[-1]]
    with mock.patch.object(trial, "following", wraps=trial.following) as following:
        found = Trial.of(config, load_model_config(config.model)).compare(dealt, "bf16")
    assert found["ok"], found
    assert dist.get_rank() or all(following.call_args.args[1])


@on_ranks(1, device="cuda")
def test_kernels_that_fail_for_the_shrunk_model_stay_on_for_the_run(tmp_path):
    def wrong(results, *others, real=attention._against_dense):
        return real([1.5 * each for each in results], *others)

    tiny_config("llama", head_dim=64).save_pretrained(tmp_path)
    with checked_anew("fused_sdpa"), mock.patch.object(attention, "_against_dense", side_effect=wrong) as compared:
        before = dict(verdicts._verdicts[get_platform().device])
        check_alone(f"model.path={tmp_path}", "data.packing=false", "train.precision=bf16-mixed")
        assert {call.args[-1].width for call in compared.call_args_list} == {64}
        assert verdicts._verdicts[get_platform().device] == before
        assert (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()) == (
            True,
            True,
        )


@pytest.mark.parametrize(
    ("model_config", "keep", "hidden"),
    [
        (LlamaConfig(hidden_size=8192, num_attention_heads=64, num_key_value_heads=8), "heads", 512),
        (Qwen2Config(hidden_size=512, num_attention_heads=4, num_key_value_heads=2), "heads", 32),
        (GPTNeoXConfig(hidden_size=256, num_attention_heads=2), "heads and hidden", 256),
    ],
    ids=["llama", "qwen2", "gpt_neox"],
)
@on_ranks(1, device="cuda")
def test_on_a_card_the_heads_keep_their_width(model_config, keep, hidden, tmp_path):
    model_config.save_pretrained(tmp_path)
    config = resolve_auto(load_config(None, [f"model.path={tmp_path}", "train.precision=fp32"]), get_platform())
    whole = Trial.of(config, load_model_config(config.model))
    assert preflight._way_to_shrink(whole) == (keep, None)
    small = whole.shrunk(keep)
    assert (head_widths(small.blueprint("fp32").model), small.model_config.hidden_size) == ({128}, hidden)


@pytest.mark.parametrize("tp", [2, 4, 8])
@pytest.mark.parametrize("width", [768, 1408, 2048])
def test_shrunk_experts_suit_the_grouped_kernel_on_each_tensor_rank(width, tp):
    assert shrink_config(Qwen3MoeConfig(moe_intermediate_size=width), tp=tp).moe_intermediate_size % (8 * tp) == 0


@pytest.mark.parametrize("said", ["CUDA error: unspecified launch failure", "CUDA out of memory. Tried to allocate"])
@on_ranks(2)
def test_an_error_of_the_device_in_the_stock_step_stops_the_run(said, saved_models):
    with (
        mock.patch.object(preflight, "load_stock", side_effect=RuntimeError(said)),
        pytest.raises(RunError, match=f"train.check stopped the run.*{said}"),
    ):
        check_alone(f"model.path={saved_models / 'llama'}")


@on_ranks(1)
def test_in_fp32_only_a_model_that_magnifies_rounding_is_allowed_more(saved_models, tmp_path):
    def rounding_like_a_card(*arguments, real=trial.load_stock):
        stock, generator = real(*arguments), torch.Generator().manual_seed(0)
        noise = lambda like: torch.randn(like.shape, generator=generator.manual_seed(0))  # noqa: E731
        stock.get_input_embeddings().register_forward_hook(lambda *call: call[-1] * (1 + 2**-24 * noise(call[-1])))
        return stock

    def a_little_off(model, real=trial.whole_gradients):
        return {name: [1.0002 * each for each in extremes] for name, extremes in real(model).items()}

    default_config("cpmant").save_pretrained(tmp_path)
    with mock.patch.object(trial, "load_stock", rounding_like_a_card):
        check_alone(f"model.path={tmp_path}", "train.precision=fp32", "data.packing=true")
    with mock.patch.object(trial, "whole_gradients", a_little_off), pytest.raises(RunError, match="limit is 1e-04"):
        check_alone(f"model.path={saved_models / 'llama'}", "train.precision=fp32")
