"""Adapters on a tied embedding and head, against peft in one process."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from hyper_parallel.distributed import ShardingPlanner
from hyper_parallel.errors import ConfigError
from tests.support.models import stock_backward, tiny_model
from tests.support.parity import assert_near
from tests.support.ranks import run_on_ranks
from tests.support.runs import RECORDS, metrics_of, settings, train_with, write_records

TIED = "model.lora={r: 2, alpha: 2, target_modules: [embed_tokens, q_proj], ensure_weight_tying: true}"
pytestmark = pytest.mark.skipif(
    not hasattr(LoraConfig(ensure_weight_tying=True), "target_modules_to_tie"), reason="this peft ties no adapters"
)


@pytest.mark.parametrize("layout", ["parallel.pp=2", "parallel.tp=2", "parallel.zero=3"])
@pytest.mark.one_case_in(2)
def test_tied_adapters_train_as_in_peft(layout, saved_models, tmp_path):
    def adapter_after(name, lr):
        overrides = [TIED, layout, f"optimizer={{lr: {lr}, schedule: constant}}", "train={steps: 3, global_batch: 4}"]
        run_on_ranks(
            2,
            train_with,
            overrides=settings(saved_models / "llama", tmp_path, *overrides, f"output.dir={tmp_path / name}"),
        )
        return PeftModel.from_pretrained(tiny_model("llama"), tmp_path / name / "model", is_trainable=True)

    write_records(tmp_path / "train.jsonl")
    stock, trained = adapter_after("start", 0), adapter_after("run", 0.01)
    optimizer = torch.optim.AdamW([p for p in stock.parameters() if p.requires_grad], lr=0.01, weight_decay=0)
    for step, line in enumerate(metrics_of(tmp_path)):
        loss, _ = stock_backward(stock, [[record] for record in RECORDS[4 * step :][:4]])
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert stock.get_input_embeddings().lora_embedding_A["default"].any()
    for ours, theirs in zip(trained.parameters(), stock.parameters(), strict=True):
        assert_near(ours, theirs)


def test_tied_adapters_stay_equal_in_mixed_precision(saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    overrides = [TIED, "train={steps: 2, precision: bf16-mixed}", "optimizer.lr=0.01"]
    run_on_ranks(1, train_with, overrides=settings(saved_models / "llama", tmp_path, *overrides))
    tensors = load_file(tmp_path / "run/model/adapter_model.safetensors")
    head, table = "base_model.model.lm_head", "base_model.model.model.embed_tokens"
    for own, other in ("AB", "BA"):
        assert tensors[f"{head}.lora_{own}.weight"].any()
        assert tensors[f"{head}.lora_{own}.weight"].equal(tensors[f"{table}.lora_embedding_{other}"].T)


def test_adapters_that_a_script_has_tied_are_refused_by_name():
    config = LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True)
    with pytest.raises(ConfigError, match="ensure_weight_tying"):
        ShardingPlanner().plan(get_peft_model(tiny_model("llama"), config))
