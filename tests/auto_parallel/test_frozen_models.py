"""Estimates and searches for pairs, references and teachers."""

import json

import pytest
import torch

from benchmarks.cpu_runs import OBJECTIVE_CASES, config_of, estimated_over_live
from benchmarks.known_runs import model_folder
from hyper_parallel import forward_backward
from hyper_parallel.auto_parallel import estimate, local_run, search
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation import Formulas, MemType, Term
from hyper_parallel.blueprint import Blueprint, resolve_auto
from hyper_parallel.cli import main
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.objectives import DPO, objective_for
from hyper_parallel.platform import get_platform
from tests.support.ranks import run_on_ranks

LLAMA = f"model.path={model_folder('llama-3.1-8b')}"
IN_MEMORY = "objective.name=dpo objective.precompute_ref_log_probs=false"


def llama(settings, devices=8, **options):
    return estimate(load_config(None, [LLAMA, *settings.split()]), devices, **options)


@pytest.mark.parametrize("case", OBJECTIVE_CASES)
@pytest.mark.one_case_in(26)
def test_each_stage_peaks_where_the_live_tensors_of_real_ranks_do(case):
    ratios = estimated_over_live(*OBJECTIVE_CASES[case])
    assert ratios == pytest.approx([1] * len(ratios), rel=0.03)


def test_a_reference_costs_its_shard_and_its_forwards_and_a_cached_one_nothing():
    usual = "memory.recompute=none data.seq_len=2048"
    held, cached, kto = (llama(f"{usual} {each}") for each in (IN_MEMORY, "objective.name=dpo", "objective.name=kto"))
    shard = held.parameters * 2 / 8 / 2**30
    assert held.by_term_gib()[Term.FROZEN_WEIGHTS] == pytest.approx((shard, shard))
    assert held.peak_gib - cached.peak_gib == pytest.approx(shard) == held.frozen[0].at_peak_gib
    assert held.step_s - cached.step_s == pytest.approx(held.frozen[0].step_s)
    assert cached.frozen[0].caching_s == pytest.approx(held.frozen[0].step_s, rel=0.02)
    assert held.mfu * held.step_s / (cached.mfu * cached.step_s) == pytest.approx(4 / 3, rel=0.02)
    assert held.tokens_per_s * held.step_s == pytest.approx(8 * 2 * 2048)
    assert kto.frozen[0].step_s == pytest.approx(3 * kto.placement.time.pass_s[0], rel=0.05)


def test_the_adapters_off_cost_time_and_no_memory():
    found = estimate(config_of("dense", f"{IN_MEMORY} model.lora.r=4"), 2)
    assert (found.frozen[0].held, found.fullest.by_type_gib[MemType.FROZEN_MODEL]) == ("adapters off", 0)
    assert 0.2 < found.frozen[0].step_s / found.step_s < 0.5


def test_a_formula_prices_a_quantised_reference():
    config, formulas = config_of("dense", IN_MEMORY), Formulas(terms={Term.FROZEN_WEIGHTS: lambda _, size: size / 4})
    usual, small = (estimate(config, 2, formulas=each).by_term_gib() for each in (None, formulas))
    assert small[Term.FROZEN_WEIGHTS][1] == usual[Term.FROZEN_WEIGHTS][1] / 4
    assert small[Term.WEIGHTS] == usual[Term.WEIGHTS]


def test_without_room_for_two_models_auto_caches_the_reference():
    roomy = "objective.name=dpo train.steps=9 train.global_batch=2 data.seq_len=16 memory.swap=none parallel.dp_shard=1"
    both, one = (
        estimate(config_of("wide", f"{roomy} objective.precompute_ref_log_probs={each}"), 1, "cpu")
        for each in (False, True)
    )
    tight = f"{roomy} memory.budget_gib={1.093 * (both.peak_gib + one.peak_gib) / 2}"
    key = "objective.precompute_ref_log_probs"
    assert key not in local_run.choose(config_of("wide", roomy))[0]
    assert key not in local_run.choose(config_of("wide", f"{tight} data.streaming=true"))[0]
    unnamed = config_of("wide", tight.replace("objective.name=dpo", ""))
    assert (
        local_run.with_chosen(unnamed, local_run.choose(unnamed, DPO())[0]).objective.precompute_ref_log_probs is True
    )
    assert f"{key}=true" in search(config_of("wide", tight), 1, "cpu", top=1).candidates[0].overrides


def test_a_run_that_does_not_fit_is_told_of_the_cache_and_of_lora(capfd, tmp_path):
    page = tmp_path / "page.html"
    settings = [LLAMA, *IN_MEMORY.split(), "memory.recompute=full", "memory.swap=none", "data.seq_len=1024"]
    settings.append("memory.offload=none")
    peak = estimate(load_config(None, settings), 2).peak_gib
    arguments = ["estimate", *settings, f"memory.budget_gib={peak - 0.1}", "--devices=2", f"--html={page}", "--json"]
    assert main(arguments) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["advice"]["overrides"] == ["objective.precompute_ref_log_probs=true"]
    assert found["with_lora"]["overrides"] == ["model.lora.r=16"]
    assert (found["frozen"][0]["role"], found["frozen"][0]["held"]) == ("reference", "in memory")
    assert "<dt>reference</dt>" in page.read_text()


def test_search_offers_only_what_the_teacher_can_take(tmp_path):
    fields = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **fields}))
    usual, distill = "parallel.cp=1 train.global_batch=4", f"objective.name=distill objective.teacher={tmp_path}"

    def offered(settings):
        return {
            each for found in search(config_of("dense", settings), 2, top=99).candidates for each in found.overrides
        }

    assert offered(usual) - offered(f"{usual} {distill}") >= {"parallel.tp=2", "parallel.pp=2"}
    with pytest.raises(ConfigError, match=r"objective\.teacher=.*tp=2"):
        estimate(config_of("dense", f"{distill} parallel.tp=2"))


@pytest.mark.parametrize(
    ("settings", "engine", "message"),
    [
        ("objective.name=distill objective.teacher={wide_teacher}", "hyper_parallel", "another vocabulary"),
        (IN_MEMORY, "fsdp2", "cannot be priced with a reference"),
    ],
)
def test_what_cannot_be_priced_is_refused(settings, engine, message):
    with pytest.raises(ConfigError, match=message):
        estimate(config_of("dense", settings), engine=engine)


def counts_of_a_step(config):
    config, metrics = resolve_auto(config, get_platform()), {}
    ids = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 5, 9, 10, 11]])
    pair = {"input_ids": ids, "labels": ids.where(ids > 5, -100)}
    forward_backward(Blueprint.of(config).build(), [pair], metrics, objective=objective_for(config.objective))
    return metrics["tokens"], metrics["computed_tokens"]


@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_a_step_counts_a_shared_prompt_once_for_the_mfu(axis):
    config = config_of("dense", f"objective.name=simpo parallel.{axis}=2")
    assert run_on_ranks(2, counts_of_a_step, config=config) == [(16, 12)] * 2  # the prompt's last token has two targets
