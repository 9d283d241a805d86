"""Checkpoints that the first release wrote. Never make them again: every later version must open these very files.

Both are of step 2 of a run of 4 steps from `model/` on `train.jsonl`. `full` was saved with tp 2 and dp_shard 2, and
`lora` on 2 ranks. Each has the losses that its run went on to have.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hyper_parallel.checkpoint.export_saved import export_checkpoint
from tests.support.models import stock_losses
from tests.support.ranks import run_on_ranks
from tests.support.runs import metrics_of, settings, train_with

FILES = Path(__file__).parent / "format_1"
COMMON = ["train={steps: 4, global_batch: 3}", "optimizer.lr=0.05", "data.shuffle=true"]
RUNS = {"full": [], "lora": ["model.lora.r=2"]}


def losses_of(kind):
    return json.loads((FILES / kind / "losses.json").read_text())


@pytest.mark.parametrize("kind", RUNS)
def test_it_resumes(kind, tmp_path):
    shutil.copytree(FILES / kind / "step-2", tmp_path / "run/checkpoints/step-2")
    shutil.copy(FILES / "train.jsonl", tmp_path)
    run_on_ranks(1, train_with, overrides=settings(FILES / "model", tmp_path, *COMMON, *RUNS[kind]))
    assert [line["loss"] for line in metrics_of(tmp_path)] == pytest.approx(losses_of(kind)["steps 3 and 4"], rel=1e-4)


@pytest.mark.parametrize("kind", RUNS)
def test_it_exports(kind, tmp_path):
    merged = {"merge": True, "base": str(FILES / "model")} if kind == "lora" else {}
    export_checkpoint(FILES / kind / "step-2", tmp_path, **merged)
    rows = [[json.loads(line)] for line in (FILES / "train.jsonl").read_text().splitlines()]
    loss, _ = stock_losses(AutoModelForCausalLM.from_pretrained(tmp_path), rows)
    assert loss.item() == pytest.approx(losses_of(kind)["all records after step 2"], rel=1e-4)
