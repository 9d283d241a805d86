"""TRL's real trainers on our engine, against themselves in one process."""

import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from hyper_parallel import HSDPModule, Strategy
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration import trl as ours
from tests.objectives.trl_oracle import tokenizer_for
from tests.support.data import chat
from tests.support.models import perturbed, tiny_config
from tests.support.old_libraries import is_before
from tests.support.ranks import run_on_ranks
from tests.support.trainers import (
    Recorder,
    arguments,
    assert_same_steps,
    assert_same_tensors,
    is_rank,
    launching,
    saved_tensors,
)

PAIRS = [(f"Count to {last}.", " ".join(map(str, range(last))), "No" + "!" * last) for last in range(2, 18)]
FIGURES = ("rewards/margins", "eval_rewards/margins", "num_tokens")


class WithTrlsFigures(Recorder):
    def on_log(self, args, state, control, logs, **kwargs):
        super().on_log(args, state, control, logs, **kwargs)
        self.steps[state.global_step].update({key: logs[key] for key in FIGURES if key in logs})


def records_for(kind):
    if kind == "SFT":
        return [{"messages": chat(prompt, chosen)} for prompt, chosen, _ in PAIRS]
    return [
        {"prompt": chat(prompt), "chosen": chat(prompt, chosen)[1:], "rejected": chat(prompt, rejected)[1:]}
        for prompt, chosen, rejected in PAIRS
    ]


def save_model(folder, family):
    tokenizer = tokenizer_for("dpo")
    perturbed(lambda: AutoModelForCausalLM.from_config(tiny_config(family, vocab_size=len(tokenizer)))).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    for kind in ("SFT", "DPO"):
        Dataset.from_list(records_for(kind)).save_to_disk(folder / kind)
    return str(folder)


@launching
def train(folder, model, kind, strategy=None, lora=False, resume=None, **changes):
    keywords, data_ranks, recorder = {}, 1, WithTrlsFigures()
    if is_rank():
        keywords["strategy"] = Strategy(**strategy)
        data_ranks = dist.get_world_size() // keywords["strategy"].tp
    if lora:
        keywords["peft_config"] = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    usual, config = arguments(folder, data_ranks), getattr(trl, f"{kind}Config")
    names = "use_cpu max_steps per_device_train_batch_size gradient_accumulation_steps"
    names += " learning_rate adam_epsilon max_grad_norm logging_steps disable_tqdm report_to dataloader_pin_memory"
    settings = {name: getattr(usual, name) for name in names.split()} | {"bf16": False, "save_steps": 2} | changes
    # TRL's own eval_loss is a mean over each rank's batches, and the one that older releases inherit over global ones.
    settings["per_device_eval_batch_size"] = 2 // data_ranks if is_before("trl", "1.0") else 1
    records = Dataset.load_from_disk(f"{model}/{kind}")  # its ranks need one folder for their cache
    torch.manual_seed(0)  # older releases draw the adapters before they seed
    trainer = getattr(ours if is_rank() else trl, f"{kind}Trainer")(
        model,
        args=config(str(folder), **settings),
        train_dataset=records,
        eval_dataset=records.select(range(8)),
        callbacks=[recorder],
        **keywords,
    )
    if is_rank() and kind == "DPO" and not (lora or changes.get("precompute_ref_log_probs")):
        assert isinstance(trainer.ref_model, HSDPModule)
    trainer.train(resume)
    trainer.evaluate()
    trainer.save_model()
    return recorder.steps


@pytest.mark.parametrize(
    ("kind", "ranks", "strategy", "settings"),
    [
        ("SFT", 2, {}, {}),
        ("SFT", 4, {"tp": 2, "sp": True}, {"loss_type": "dft"}),
        ("SFT", 2, {}, {"lora": True, "packing": True, "max_length": 64}),
        ("SFT", 2, {"ep": 2}, {"family": "qwen3_moe"}),
        ("DPO", 2, {}, {}),
        ("DPO", 4, {"tp": 2}, {}),
        ("DPO", 2, {}, {"lora": True}),
        ("DPO", 2, {}, {"precompute_ref_log_probs": True}),
        ("DPO", 2, {"zero": 1}, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    ],
    ids=str,
)
@pytest.mark.one_case_in(4)
def test_losses_gradients_and_weights_equal_those_of_one_process(tmp_path, kind, ranks, strategy, settings):
    settings = dict(settings, kind=kind)
    settings["model"] = save_model(tmp_path / "model", settings.pop("family", "llama"))
    expected = train(tmp_path / "stock", **settings)
    for cached in (tmp_path / "model").rglob("cache-*"):
        cached.unlink()
    for steps in run_on_ranks(ranks, train, folder=tmp_path / "ours", strategy=strategy, **settings):
        assert_same_steps(steps, expected)
    assert_same_tensors(saved_tensors(tmp_path / "ours"), saved_tensors(tmp_path / "stock"))


@pytest.mark.one_case_in(2)
def test_dpo_resumes_on_another_layout(tmp_path):
    settings = {"kind": "DPO", "model": save_model(tmp_path / "model", "llama")}
    run_on_ranks(2, train, folder=tmp_path / "whole", strategy={}, **settings)
    resume = str(tmp_path / "whole/checkpoint-2")
    run_on_ranks(2, train, folder=tmp_path / "resumed", strategy={"tp": 2}, resume=resume, **settings)
    assert_same_tensors(saved_tensors(tmp_path / "resumed"), saved_tensors(tmp_path / "whole"))


def test_cp_is_refused():
    with pytest.raises(ConfigError, match="runs the decoder on whole rows"):
        ours.SFTTrainer("absent", strategy=Strategy(cp=2))
