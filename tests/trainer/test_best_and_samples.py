"""`train.best`, `train.patience` and `output.samples`."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from hyper_parallel import Callback, Run
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, results_of, saved_steps, settings, write_records

SCORES = [9, 1, 3, 2, 3, float("nan"), 4, 4, 4]


@pytest.fixture
def job(saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    overrides = "optimizer.lr=1e-2", "train={steps: 8, global_batch: 2, eval_every: 1}", "data.eval=0.2"
    return settings(saved_models / "llama", tmp_path, *overrides, "output.keep=1")


class Scores(Callback):
    def __init__(self, stop_after=None):
        self.stop_after = stop_after

    def on_evaluate(self, run, metrics):
        if dist.get_rank() == 0:
            metrics.update({"accuracy": SCORES[metrics["step"]], "own_loss/a": -SCORES[metrics["step"]]})
        if metrics["step"] == self.stop_after:
            run.stop()


def held_out_loss_after(overrides, stop_after=None):
    run = Run(None, overrides, callbacks=[Scores(stop_after)])
    run.fit()
    return run.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.best=accuracy", "model.lora.r=2"],
        ["train.best=own_loss/a", "train.precision=bf16-mixed", "parallel={zero: 2, dp_replicate: 2}"],
    ],
)
@pytest.mark.one_case_in(2)
def test_the_best_step_outlives_pruning_a_resume_and_the_runs_patience(overrides, job, tmp_path):
    job += [*overrides, "train.patience=3", "output.save_every=1"]
    run_on_ranks(2, held_out_loss_after, overrides=job, stop_after=4)
    assert saved_steps(tmp_path) == [2, 4]
    (loss, _) = run_on_ranks(2, held_out_loss_after, overrides=job)
    lines, exported = results_of(tmp_path)
    assert (len(lines), saved_steps(tmp_path), loss) == (5, [2, 5], lines[1]["eval_loss"])
    for number, path in enumerate((tmp_path / "run/checkpoints/step-2", tmp_path / "run")):
        export_checkpoint(path, tmp_path / str(number))
        assert {each.name: each.read_bytes() for each in tmp_path.glob(f"{number}/*.safetensors")} == exported
    shutil.rmtree(tmp_path / "run/model")
    assert run_on_ranks(2, held_out_loss_after, overrides=job) == [loss, loss]
    assert results_of(tmp_path) == (lines, exported)


@on_ranks(1)
def test_the_best_so_far_holds_for_a_longer_run_but_not_in_another_folder(job, tmp_path):
    job += ["train.best=accuracy", "output.save_every=3"]
    held_out_loss_after([*job, "train.steps=3"])
    longer = [*job, "train.steps=5", f"output.resume={tmp_path / 'run/checkpoints/step-3'}"]
    assert held_out_loss_after(longer) == metrics_of(tmp_path)[1]["eval_loss"]
    elsewhere = held_out_loss_after([*longer, f"output.dir={tmp_path / 'other/run'}"])
    assert elsewhere == metrics_of(tmp_path)[3]["eval_loss"]


class Rising(Callback):
    def on_evaluate(self, run, metrics):
        metrics[run.config.train.best] = metrics["step"]


@on_ranks(1)
def test_the_name_or_the_user_says_which_way_is_better(job, tmp_path):
    for name, greater, step in (("eval_perplexity", "null", 1), ("errors", "false", 1), ("own_loss", "true", 2)):
        overrides = "train.steps=2", f"train.best={name}", f"train.greater_is_better={greater}", "output.resume=never"
        Run(None, [*job, *overrides], callbacks=[Rising()]).fit()
        assert json.loads((tmp_path / "run/run.json").read_text())["best_step"] == step


@on_ranks(1)
def test_an_unknown_metric_is_refused_before_training(job, tmp_path):
    with pytest.raises(ConfigError, match=r"train\.best=loss is no metric .* Use eval_loss\."):
        Run(None, [*job, "train.best=loss"])
    with pytest.raises(ConfigError, match="Use eval_loss, accuracy or own_loss/a"):
        Run(None, [*job, "train.best=acuracy"], callbacks=[Scores()]).fit()
    assert metrics_of(tmp_path) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.patience=2", "needs train.best"),
        ("train={patience: 2, best: eval_loss}", "needs train.eval_every"),
        ("train.greater_is_better=false", "needs train.best"),
        ("train.callbacks=Mine", "package.module:Class"),
        ("output.sample_tokens=5", "no effect without output.samples"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, ["model.path=m", override])


def test_a_prompt_keeps_its_commas():
    assert load_config(None, ["model.path=m", "output.samples=Hello, world"]).output.samples == ("Hello, world",)


def save_with_tokenizer(folder):
    model = tiny_model("llama", attention_dropout=0.3)
    words = ["end", "user", "assistant", *(f"w{number}" for number in range(3, model.config.vocab_size))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "w3"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="end")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    model.config.eos_token_id = model.generation_config.eos_token_id = 0
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return tokenizer


def fit_until(overrides, step=None):
    Run(None, overrides, callbacks=[Scores(step)]).fit()


@pytest.mark.parametrize(
    ("layout", "is_chat", "device"),
    [
        ("parallel.zero=3", True, "cpu"),
        ("parallel.pp=2", False, "cpu"),
        ("parallel={tp: 2, sp: true}", True, "cpu"),
        ("parallel.cp=2", False, "cpu"),
        ("model.lora.r=2", False, "cpu"),
        pytest.param("parallel.zero=2", True, "cuda", marks=pytest.mark.cuda(cards=2)),
    ],
)
@pytest.mark.one_case_in(6)
def test_samples_are_the_stock_models_and_change_nothing(layout, is_chat, device, tmp_path):
    tokenizer = save_with_tokenizer(tmp_path / "model")
    chat = {"messages": [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7 w8 w9"}]}
    write_records(tmp_path / "train.jsonl", [chat if is_chat else {"text": "w5 w6 w7 w8 w9"}] * 4)
    job = settings(tmp_path / "model", tmp_path, "optimizer.lr=1e-2", "train={steps: 4, global_batch: 2}", layout)
    job += ["train.precision=fp32", "train.check=false"]
    run_on_ranks(2, fit_until, device=device, overrides=[*job, f"output.dir={tmp_path / 'plain/run'}"])
    job += ["output.samples=[w5 w6, w9]", "output.sample_tokens=4", "train.eval_every=2", "output.save_every=1"]
    run_on_ranks(2, fit_until, device=device, overrides=[*job, "output.report_to=tensorboard"], step=2)
    shutil.rmtree(tmp_path / "run/checkpoints/step-2")
    run_on_ranks(2, fit_until, device=device, overrides=job)
    assert [line["loss"] for line in metrics_of(tmp_path)] == [line["loss"] for line in metrics_of(tmp_path / "plain")]

    samples = [json.loads(line) for line in (tmp_path / "run/samples.jsonl").read_text().splitlines()]
    assert [(each["step"], each["prompt"]) for each in samples] == [(n, p) for n in (0, 2, 4) for p in ("w5 w6", "w9")]
    for folder, found in (("model", samples[:2]), ("run/model", samples[-2:])):
        stock = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        for each in found:
            prompt = tokenizer(f"user {each['prompt']} end assistant" if is_chat else each["prompt"])["input_ids"]
            tokens = stock.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False, pad_token_id=0)
            assert each["completion"] == tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)
    (events,) = (tmp_path / "run/tensorboard").iterdir()
    assert f"w9\n    ---\n    {samples[1]['completion']}".encode() in events.read_bytes()
