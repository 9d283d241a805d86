"""Generated code with preferences, reward models and distillation."""

import pytest
import torch.distributed as dist

from hyper_parallel.codegen.bundle import check, generate
from hyper_parallel.config import load_config
from tests.codegen.test_generated_training import STRATEGIES, verified, write_bundle
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.runs import metrics_of, settings, train_with, write_records
from tests.verify.test_frozen_models import UNCACHED, records_for


@pytest.mark.parametrize(
    ("family", "axis", "case"),
    [
        ("llama", "sp", f"dpo {UNCACHED}"),
        ("qwen3", "ring", "kto model.lora.r=4"),
        ("llama", "ulysses", "orpo"),
        ("qwen3", "sp", "reward"),
        ("qwen2_moe", "ep", "reward model.lora.r=4"),
        ("llama", "tp", "distill objective.teacher=@gemma2"),
    ],
)
@pytest.mark.one_case_in(6)
@on_ranks(2)
def test_each_equals_the_stock_model(family, axis, case, saved_models, tmp_path):
    overrides = f"objective.name={case}".replace("@", f"{saved_models}/").split()
    overrides = write_bundle(tmp_path, tiny_model(family), f"parallel={STRATEGIES[axis]}", *overrides)
    for shrink in (False, True):
        verdict = verified(tmp_path, *overrides, shrink=shrink)
        assert dist.get_rank() or (verdict["ok"], verdict["stand_in"]) == (True, None), verdict


@pytest.mark.parametrize("name", ["dpo", "reward"])
@pytest.mark.one_case_in(2)
@on_ranks(2)
def test_a_run_equals_one_without_the_bundle_and_without_dropout(name, tmp_path):
    stock, overrides = tiny_model("llama", attention_dropout=0.5), ["parallel.tp=2", f"objective.name={name}"]
    generated, *_ = write_bundle(tmp_path, stock, *overrides)
    losses = []
    for own in ([generated], ["model.overrides.attention_dropout=0.0"]):
        folder = tmp_path / str(len(losses))
        if dist.get_rank() == 0:
            folder.mkdir()
            write_records(folder / "train.jsonl", records_for("pairs"))
        dist.barrier()
        train_with(settings(tmp_path / "model", folder, "train.steps=2", "optimizer.lr=0.01", *overrides, *own))
        losses.append([line["loss"] for line in metrics_of(folder)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_only_a_value_head_makes_a_bundle_stale(saved_models, tmp_path):
    def config(name):
        return load_config(None, [f"model.path={saved_models / 'llama'}", f"objective.name={name}"])

    generate(config("sft"), 2, tmp_path)
    assert check(config("dpo"), 2, tmp_path).ok
    reason, *_ = check(config("reward"), 2, tmp_path).stale
    assert reason == 'the class: "LlamaForCausalLM" in the bundle, and "LlamaForSequenceClassification" now'
