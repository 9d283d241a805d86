"""A run trains a reward model from a causal one or another reward model, and exports what stock classes load."""

import json
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from hyper_parallel.blueprint import plan_for
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError, ModelError
from hyper_parallel.trainer import exporting
from tests.support.data import byte_tokenizer
from tests.support.logs import warnings_heard
from tests.support.models import tiny_config, tiny_model
from tests.support.parity import assert_near, whole
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, settings, train_with, write_records
from tests.support.steps import blueprint_of

PAIRS = [
    {
        "prompt": f"Is {number} even? ",
        "chosen": ("Yes.", "No, odd.")[number % 2],
        "rejected": "Who knows" + "?" * number,
    }
    for number in range(4)
]
REWARD = "objective.name=reward"


def save_causal(folder, family="llama"):
    """Its tokenizer has no padding token, so EOS, which ends each answer, takes that place."""
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained(folder)
    tiny_model(family, vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


def run(ranks, source, folder, *overrides):
    """Each step takes all pairs."""
    folder.mkdir(exist_ok=True)
    write_records(folder / "train.jsonl", PAIRS)
    common = [REWARD, "train.steps=3", "train.global_batch=4", "optimizer={lr: 0.01, schedule: constant}"]
    saving = ["output.save_every=1", "output.keep_every=1"]
    run_on_ranks(ranks, train_with, overrides=settings(source, folder, *common, *saving, *overrides))
    return [line["loss"] for line in metrics_of(folder) if "loss" in line]


def loss_of(model, folder):
    """In one padded batch, as a user would score."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [pair["prompt"] + pair[side] + tokenizer.eos_token for pair in PAIRS for side in ("chosen", "rejected")]
    with torch.no_grad():
        scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
    return -logsigmoid(scores[:, 0] - scores[:, 1]).mean()


def loaded(folder):
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
def test_from_a_causal_model_to_a_reward_model_and_on(family, tmp_path):
    source, first = save_causal(tmp_path / "source", family), tmp_path / "first"
    losses = run(2, source, first, "parallel.pp=2")
    assert losses[2] < losses[0]
    exported = first / "run/model"
    assert not any("lm_head" in key for key in load_file(exported / "model.safetensors"))
    assert not (exported / "generation_config.json").exists()

    (second,) = (each for each in first.glob("run/checkpoints/step-*") if each.name.endswith("2"))
    export_checkpoint(second, tmp_path / "second")
    assert_near(loss_of(loaded(tmp_path / "second"), tmp_path / "second"), torch.tensor(losses[2]))

    resumed = run(2, source, tmp_path / "resumed", "parallel.tp=2", f"output.resume={second}")
    assert resumed[-1] == pytest.approx(losses[2], rel=1e-4)
    again = run(2, exported, tmp_path / "again", "parallel.cp=2", "train.steps=1")
    assert_near(loss_of(loaded(exported), exported), torch.tensor(again[0]))


@pytest.mark.one_case_in(2)
def test_an_adapter_holds_the_head_and_merges(tmp_path):
    source, lora = save_causal(tmp_path / "source"), "model.lora={r: 2}"
    losses = run(2, source, tmp_path, lora, "parallel.pp=2")
    (second,) = (each for each in tmp_path.glob("run/checkpoints/step-*") if each.name.endswith("2"))
    export_checkpoint(second, merged := tmp_path / "merged", merge=True)
    assert_near(loss_of(loaded(merged), merged), torch.tensor(losses[2]))

    first = second.with_name(second.name[:-1] + "1")
    resumed = run(2, source, tmp_path / "resumed", lora, "train.steps=2", f"output.resume={first}")
    assert resumed[-1] == pytest.approx(losses[1], rel=1e-4)
    in_bf16 = run(2, merged, tmp_path / "bf16", lora, "train.steps=1", "train.precision=bf16-mixed", "parallel.tp=2")
    assert in_bf16[0] == pytest.approx(losses[2], rel=0.01)
    export_checkpoint(second, tmp_path / "adapter")
    for adapter in (tmp_path / "adapter", tmp_path / "resumed/run/model"):
        assert json.loads((adapter / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
        config = AutoConfig.from_pretrained(adapter / "base_config")
        base = AutoModelForSequenceClassification.from_pretrained(source, config=config)
        assert_near(loss_of(PeftModel.from_pretrained(base, adapter), adapter), torch.tensor(losses[2]))


def test_the_run_says_how_to_load_an_adapters_base(tmp_path):
    (tmp_path / "base_config").mkdir()
    config = load_config(None, ["model.path=base", REWARD, "model.lora={r: 2}"])
    with mock.patch.object(exporting, "logger") as logger:
        exporting._announce(config, mock.Mock(model=tmp_path))
    assert tmp_path / "base_config" in logger.info.call_args.args


def test_a_new_head_depends_on_the_seed_and_not_on_the_layout(tmp_path):
    run_on_ranks(2, compare_new_heads, source=save_causal(tmp_path))


def compare_new_heads(source):
    sharded, split, other = (
        whole(blueprint_of(source, REWARD, setting).build().score.weight)
        for setting in ("parallel.dp_shard=2", "parallel.tp=2", "train.seed=99")
    )
    assert sharded.equal(split)
    assert not sharded.equal(other)


@on_ranks(1)
def test_the_plan_has_the_value_head_and_nothing_warns_of_the_other(tmp_path):
    source = save_causal(tmp_path, "qwen3")
    plan = plan_for(load_config(None, [f"model.path={source}", REWARD, "parallel.tp=2"]), 2)
    assert plan.architecture == "Qwen3ForSequenceClassification"
    assert plan.parameters["score.weight"].shape == (1, 24)
    with warnings_heard() as heard:
        blueprint = blueprint_of(source, REWARD)
    assert not heard
    assert blueprint.model.get_input_embeddings().padding_idx is None  # or EOS would not be trained
    assert blueprint_of(source, REWARD, "model.overrides.pad_token_id=5").model.config.pad_token_id == 5


@on_ranks(1)
def test_what_cannot_be_a_reward_model_is_refused(tmp_path):
    tiny_config("mamba").save_pretrained(tmp_path / "mamba")
    with pytest.raises(ModelError, match="mamba model, for which transformers has no"):
        blueprint_of(tmp_path / "mamba", REWARD)
    for labels in (1, 3):
        classifier = AutoModelForSequenceClassification.from_config(tiny_config("qwen3", num_labels=labels))
        classifier.save_pretrained(tmp_path / str(labels))
    with pytest.raises(ModelError, match="a classifier with 3 labels"):
        blueprint_of(tmp_path / "3", REWARD)
    with pytest.raises(ModelError, match="It is a reward model"):
        blueprint_of(tmp_path / "1")
    with pytest.raises(ConfigError, match="writes no text"):
        blueprint_of(tmp_path / "1", REWARD, "output.samples=[Hello]")
