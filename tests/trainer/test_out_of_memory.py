"""Runs on simulated cards that are too small."""

import re
import subprocess
from unittest import mock

import pytest
import torch

from hyper_parallel.config import load_config
from hyper_parallel.errors import RunError
from hyper_parallel.trainer.out_of_memory import Expectation, explaining_out_of_memory
from tests.support.models import document, tiny_config
from tests.support.ranks import on_ranks
from tests.support.runs import command, metrics_of, settings, write_records

SMALL_GIB = 0.05


@pytest.mark.parametrize("gib", [[8, SMALL_GIB], SMALL_GIB], ids=["one rank", "all ranks"])
@pytest.mark.one_case_in(6)
def test_all_ranks_end_with_both_figures_and_a_setting_that_works(gib, cards, tmp_path):
    tiny_config("llama", intermediate_size=2048, num_hidden_layers=4).save_pretrained(tmp_path / "model")
    write_records(tmp_path / "train.jsonl", [document(64, 63, seed) for seed in range(32)])
    sizes = "data.seq_len=64", "train={steps: 1, micro_batch: 16, check: false}", "memory={recompute: none, swap: none}"

    def train(*more):
        arguments = command("train", *settings(tmp_path / "model", tmp_path, "model.init=random", *sizes, *more))
        return subprocess.run(arguments, env=cards(2, gib), capture_output=True, text=True, timeout=400)

    done = train()
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    pattern = r"error: Rank (\d) is out of memory. It had reached (\S+) GiB.* The estimate was (\S+) GiB"
    ((rank, reached, estimated),) = re.findall(pattern, done.stderr)
    assert 0.8 * SMALL_GIB < float(reached) <= SMALL_GIB < float(estimated)
    advice = re.search("Set (.*), for which the estimate is", done.stderr)[1].split()
    assert advice[:2] == ["train.micro_batch=8", "train.global_batch=32"]
    if gib == SMALL_GIB:
        assert train(*advice).returncode == 0
        assert metrics_of(tmp_path)[0]["peak_memory_gib"] < SMALL_GIB
    else:
        assert rank == "1"


@pytest.mark.parametrize(("free", "said"), [(50, "its host can pin no more"), (1, "look at the host's memory too")])
@on_ranks(1, device="cuda")
def test_a_lack_of_pinned_memory_is_not_answered_with_more_pinning(free, said):
    config = load_config(None, ["model.path=none", "memory.offload=optimizer"])
    with (
        mock.patch("torch.cuda.mem_get_info", return_value=(free * 2**30, 80 * 2**30)),
        pytest.raises(RunError, match=said) as caught,
        explaining_out_of_memory(Expectation(config)),
    ):
        raise torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported")
    assert not re.search("swap=blocks|offload=all", str(caught.value))
    assert ("memory.offload=none" in str(caught.value)) == (free == 50)
