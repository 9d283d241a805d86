"""Estimates, plans and bundles for an objective of the user's."""

import pytest

from benchmarks.cpu_runs import config_of, peak_live_bytes
from hyper_parallel.auto_parallel import estimate, local_run, search
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation import MemType
from hyper_parallel.cli import main
from hyper_parallel.errors import ConfigError
from tests.support.ranks import run_on_ranks
from tests.verify.objectives import Centred, Exploring, Selecting, ZLoss, named

PIPELINE = "parallel.pp=2 parallel.pp_layers=[1,1] train.global_batch=4"


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        (Exploring, ""),
        (Exploring, "parallel.tp=2"),
        (Exploring, "memory.loss=full"),
        (Exploring, f"{PIPELINE} parallel.pp_schedule=gpipe"),
        (ZLoss, ""),
        (ZLoss, "parallel.tp=2"),
        (ZLoss, "parallel.cp=2"),
    ],
)
@pytest.mark.one_case_in(4)
def test_the_peak_is_that_of_the_live_tensors_of_real_ranks(objective, settings):
    config = config_of("wide", f"{named(objective)} {settings}")
    measured = max(run_on_ranks(2, peak_live_bytes, config=config))
    assert estimate(config, 2, "cpu").peak_gib * 2**30 == pytest.approx(measured, rel=0.03)


def test_log_probabilities_cost_a_fourth_product_and_keep_no_gradient_of_the_head():
    usual, custom = (
        estimate(config_of("wide", each), 1, "cpu").placement.pricing.head for each in ("", named(Centred))
    )
    assert custom.flops == pytest.approx(4 / 3 * usual.flops)
    assert sum(custom.activations.kept.values()) < 0.1 * 32000 * 32 * 4 < sum(usual.activations.kept.values())


def test_a_formula_that_needs_values_is_priced_with_its_logits_and_a_note():
    found = estimate(config_of("wide", named(Selecting)), 1, "cpu")
    assert found.fullest.by_type_gib[MemType.LOGITS] * 2**30 > 3 * 256 * 32000 * 4
    assert any("Selecting.loss does not run without values" in note for note in found.notes)


def test_search_and_auto_price_an_instance_as_they_do_its_name():
    usual, with_name = config_of("wide", ""), config_of("wide", named(ZLoss))
    (best,), (by_name,) = search(usual, 1, top=1, objective=ZLoss()).candidates, search(with_name, 1, top=1).candidates
    assert best == by_name
    assert best.peak_gib > estimate(usual, 1).peak_gib
    assert local_run.choose(usual, ZLoss())[1].peaks_gib > local_run.choose(usual)[1].peaks_gib
    with pytest.raises(ConfigError, match="cannot be imported"):
        local_run.choose(config_of("wide", "objective.name=nowhere:Loss"))


@pytest.mark.parametrize("command", ["plan", "estimate", "search --devices 1", "codegen generate --out {}"])
def test_a_name_that_cannot_be_imported_is_refused(command, tmp_path, capsys):
    model = f"model.path={config_of('wide', '').model.path}"
    assert main([*command.format(tmp_path).split(), model, "objective.name=nowhere:Loss"]) == 2
    assert "objective.name=nowhere:Loss cannot be imported" in capsys.readouterr().err
