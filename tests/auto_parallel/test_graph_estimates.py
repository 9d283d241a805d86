"""`estimate` and `search` offer nothing that a run in a CUDA graph would refuse."""

import pytest

from benchmarks.known_runs import model_folder
from hyper_parallel.auto_parallel import estimate, longest_row, search
from hyper_parallel.cli import main
from hyper_parallel.errors import ConfigError
from tests.auto_parallel.test_search import config_of

DROPOUT = "model.lora.r=16", "model.lora.dropout=0.05"


def graphed(*settings):
    return config_of("train.cuda_graphs=true", "data.seq_len=512", *settings, model="llama-3.2-1b")


def test_the_host_is_no_way_to_fit():
    small = "memory.budget_gib=14"
    assert "memory.offload=optimizer" in estimate(graphed(small, "train.cuda_graphs=auto"), 1, "h100").chosen
    found, ranking = estimate(graphed(small), 1, "h100"), search(graphed(small), 1, "h100")
    assert not found.fits and not {"swap", "offload"} & found.placement.savings.keys()
    assert ranking.candidates == [] and "train.cuda_graphs=auto" in ranking.notes[-1]


@pytest.mark.one_case_in(4)
def test_the_longest_row_stays_on_the_card():
    found = longest_row(graphed(), 1, "rtx-4090")
    assert found.seq_len and not {"swap", "offload"} & found.estimate.placement.savings.keys()


@pytest.mark.parametrize("command", [estimate, search])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [((*DROPOUT, "parallel.tp=2"), "dropout under"), (("train.precision=fp32", "data.packing=true"), "in fp32")],
)
def test_what_the_config_shows_is_refused(command, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        command(graphed(*settings), 2, "h100")


def test_a_balanced_router_is_refused_with_the_config():
    with pytest.raises(ConfigError, match="router_bias_rate counts"):
        graphed("optimizer.router_bias_rate=0.001")


def test_a_run_that_nothing_makes_fit_is_told_so_beside_what_the_graph_rules_out(capfd):
    settings = f"model.path={model_folder('llama-3.1-8b')}", "train.cuda_graphs=true", "memory.budget_gib=1"
    main(["estimate", *settings, "data.seq_len=512", "--device=h100"])
    said = " ".join(capfd.readouterr().out.split())
    assert "No small change makes it fit" in said
    assert "rules out swapping" in said


def test_search_leaves_out_tp_under_dropout():
    found = search(graphed(*DROPOUT, "train.global_batch=1"), 2, "rtx-4090").candidates
    assert found and all("parallel.tp=1" in each.overrides for each in found)
