"""Starting from an adapter or from `.bin` files, with new tokens, or with frozen parts."""

import json
import pickle
import shutil

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hyper_parallel.auto_parallel import estimate
from hyper_parallel.blueprint import plan_for
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError, InputError
from tests.models.test_quantised import verdict_of
from tests.support.data import byte_tokenizer
from tests.support.models import tiny_model
from tests.support.published import load, stored
from tests.support.ranks import run_on_ranks
from tests.support.runs import RECORDS, evaluated, last_eval_loss, metrics_of, stock_loss, write_records
from tests.trainer.test_resume import Job


@pytest.fixture(scope="module")
def adapter(saved_models, tmp_path_factory):
    """As peft saves one, with a trained head."""
    folder, stock = tmp_path_factory.mktemp("adapter"), AutoModelForCausalLM.from_pretrained(saved_models / "qwen3")
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    model, draws = get_peft_model(stock, config), torch.Generator().manual_seed(0)
    for param in (each for each in model.parameters() if each.requires_grad):
        param.data += 0.1 * torch.randn(param.shape, generator=draws)
    model.save_pretrained(folder)
    return folder


def through_peft(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)


@pytest.mark.parametrize("layout", ["parallel.zero=3", "parallel.tp=2", "parallel.pp=2"])
@pytest.mark.parametrize("as_path", [False, True])
@pytest.mark.one_case_in(3)
def test_an_adapter_goes_on_from_its_weights_and_resumes(as_path, layout, adapter, saved_models, tmp_path):
    base, settings = saved_models / "qwen3", ("train.steps=2", "train.global_batch=13", evaluated(tmp_path))
    job = Job(adapter if as_path else base, tmp_path, *settings, *[f"model.adapter={adapter}"] * (not as_path))
    job.run(2, layout, stop_after=1).run(1)
    first = next(line["loss"] for line in metrics_of(tmp_path) if "loss" in line)
    assert first == pytest.approx(stock_loss(through_peft(base, adapter)), rel=1e-5)
    assert stock_loss(through_peft(base, tmp_path / "run/model")) == pytest.approx(last_eval_loss(tmp_path), rel=1e-5)
    assert last_eval_loss(tmp_path) < first


def test_the_reference_of_a_run_that_goes_on_with_an_adapter_has_that_adapter(adapter, tmp_path):
    job = Job(adapter, tmp_path, "objective.name=dpo", "train.steps=1")
    pairs = [{"prompt_ids": [5, 6], "chosen_ids": [7, 8 + n], "rejected_ids": [9 + n]} for n in range(4)]
    write_records(tmp_path / "train.jsonl", pairs)
    assert job.run(1).column("loss") == pytest.approx([torch.tensor(2).log().item()], abs=1e-6)
    assert run_on_ranks(2, verdict_of, overrides=job.overrides)[0]["ok"]


def test_an_adapter_may_be_the_teacher(adapter, saved_models, tmp_path):
    job = Job(saved_models / "qwen3", tmp_path, "objective.name=distill", "train.steps=1")
    export_checkpoint(adapter, tmp_path / "merged", merge=True)
    losses = [
        job.run(1, f"objective.teacher={each}", "output.resume=never").column("loss")
        for each in (adapter, tmp_path / "merged")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0][0] > 1e-3


def test_other_weights_in_the_adapter_are_another_run(adapter, tmp_path):
    own = shutil.copytree(adapter, tmp_path / "adapter")
    job = Job(own, tmp_path, "train.steps=2").run(1, stop_after=1)
    with (own / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    assert "model.adapter was" in job.refusal()


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        ({"peft_type": "IA3"}, [], "of type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, [], "changes the base"),
        ({"base_model_name_or_path": "/no/such/base"}, [], "which is not there.*model.adapter"),
        ({"target_modules": ["q_proj"]}, [], "no place for .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, [], "lacks .*v_proj"),
        ({"r": 4}, [], "size mismatch"),
        ({}, ["model.lora.alpha=32"], "alpha=32, but .* trained with 6"),
        ({}, ["model.init=random"], "needs a whole model"),
    ],
)
def test_an_adapter_that_cannot_go_on_is_refused(fields, overrides, message, adapter, tmp_path):
    own = shutil.copytree(adapter, tmp_path / "adapter")
    (own / "adapter_config.json").write_text(json.dumps(json.loads((own / "adapter_config.json").read_text()) | fields))
    with pytest.raises(InputError, match=message):
        raise Job(own, tmp_path, *overrides).attempt(1)


def test_commands_without_ranks_take_an_adapters_folder(adapter):
    config = load_config(None, [f"model.path={adapter}", "data.seq_len=16"])
    trained = {name for name, each in plan_for(config, 1).parameters.items() if each.trainable}
    assert len(trained) == len(load_file(adapter / "adapter_model.safetensors"))
    assert estimate(config, 1, "cpu").fits


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_train_as_safetensors_do(shards, saved_models, tmp_path):
    (source := tmp_path / "source").mkdir()
    shutil.copy(saved_models / "qwen3/config.json", source)
    tensors = stored(saved_models / "qwen3")
    files = {key: f"pytorch_model{f'-{n % 2}' * (shards > 1)}.bin" for n, key in enumerate(tensors)}
    for number, name in enumerate(sorted(set(files.values()))):
        own = {key: tensors[key] for key in files if files[key] == name}
        torch.save(own, source / name, _use_new_zipfile_serialization=not number)
    if shards > 1:
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    Job(source, tmp_path, "train.steps=1", "optimizer.lr=0").run(2)
    torch.testing.assert_close(stored(tmp_path / "run/model"), tensors, rtol=0, atol=0)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_a_bin_file_with_code_is_refused_and_not_run(saved_models, tmp_path):
    (source := tmp_path / "source").mkdir()
    shutil.copy(saved_models / "qwen3/config.json", source)
    torch.save({"weight": Toucher(tmp_path / "ran")}, source / "pytorch_model.bin", pickle_module=pickle)
    assert "holds more than tensors" in Job(source, tmp_path).refusal()
    assert not (tmp_path / "ran").exists()


def with_tokenizer(folder, family, spare_rows):
    tokenizer = byte_tokenizer()
    model = tiny_model(family)
    model.resize_token_embeddings(len(tokenizer) + spare_rows, mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, len(tokenizer)


@pytest.mark.parametrize("spare_rows", [0, 1, 5])
@pytest.mark.parametrize(("family", "layout"), [("llama", "parallel.zero=3"), ("phi", "parallel.tp=2")])
@pytest.mark.one_case_in(3)
def test_new_tokens_start_as_the_mean_of_the_old(family, layout, spare_rows, tmp_path):
    source, size = with_tokenizer(tmp_path / "source", family, spare_rows)
    job = Job(source, tmp_path, "train.steps=1", "optimizer.lr=0", "model.add_tokens=[<a>, <b>]", layout).run(2)
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").encode("<b><a>")[-2:] == [size + 1, size]
    before, after = stored(source), AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").state_dict()
    for name in (name for name in before if "embed_tokens" in name or "lm_head" in name):
        old, kept = before[name], size + min(spare_rows, 2) * name.endswith("bias")
        means = [old[:size].mean(0, keepdim=True)] * (size + 2 - kept)
        torch.testing.assert_close(after[name], torch.cat([old[:kept], *means, old[size + 2 :]]))
    assert run_on_ranks(2, verdict_of, overrides=job.overrides)[0]["ok"]


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "pp"), ("gemma2", "cp"), ("phi", "tp"), ("qwen3", "dp_shard")]
)
@pytest.mark.one_case_in(6)
def test_lora_learns_new_tokens_in_their_own_rows(family, layout, tmp_path):
    if family == "phi" and peft.__version__.startswith("0.18."):
        pytest.skip("This peft drops the bias of a head with trainable tokens.")
    source, size = with_tokenizer(tmp_path / "source", family, 0)
    settings = "train.steps=2", "model.add_tokens=<a>", "model.lora={r: 2, trainable_token_indices: [5]}"
    job = Job(source, tmp_path, *settings, evaluated(tmp_path), f"parallel.{layout}=2")
    records = [{key: [*ids, 5, size, 7] for key, ids in each.items()} for each in RECORDS]
    write_records(tmp_path / "train.jsonl", records)
    for shrink in (False, True):
        assert run_on_ranks(2, verdict_of, overrides=job.overrides, shrink=shrink)[0]["ok"]
    job.run(2, stop_after=1).run(2)
    expected = pytest.approx(last_eval_loss(tmp_path), rel=1e-5)
    base = AutoModelForCausalLM.from_pretrained(source)
    base.resize_token_embeddings(size + 1, mean_resizing=False)
    if base.lm_head.bias is not None:
        base.lm_head.bias.data[size] = base.lm_head.bias[:size].mean()
    assert stock_loss(PeftModel.from_pretrained(base, tmp_path / "run/model"), records) == expected

    export_checkpoint(tmp_path / "run", tmp_path / "merged", merge=True)
    assert stock_loss(load(tmp_path / "merged"), records) == expected
    assert stored(tmp_path / "merged").keys() == stored(source).keys()
    again = Job(tmp_path / "run/model", tmp_path / "again", "train.steps=1", "train.global_batch=13")
    write_records(again.folder / "train.jsonl", records)
    assert again.run(1).column("loss")[0] == expected


@pytest.mark.one_case_in(2)
def test_an_adapter_holds_the_new_rows_of_every_table(published, tmp_path):
    source = published("gemma4")
    size = len(AutoTokenizer.from_pretrained(source))
    job = Job(source, tmp_path, "train.steps=2", "model.add_tokens=<a>", "model.lora.r=2", evaluated(tmp_path))
    records = [{key: [*ids, size, 7] for key, ids in each.items()} for each in RECORDS]
    write_records(tmp_path / "train.jsonl", records)
    assert "a row of its own" not in job.run(1, "data.packing=true", "data.seq_len=40").warnings
    adapted = PeftModel.from_pretrained(load(source), tmp_path / "run/model")
    assert stock_loss(adapted, records) == pytest.approx(last_eval_loss(tmp_path), rel=1e-5)
    again = Job(tmp_path / "run/model", tmp_path / "again", "model.add_tokens=[<a>, <b>]")
    assert "never be learnt. Merge the adapter first" in again.refusal()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.freeze=embed_tokens"], "never be learnt. Take it out of model.freeze"),
        (["model.lora.modules_to_save=embed_tokens"], "in lm_head are frozen.*both tied tables"),
        (["model.lora.modules_to_save=lm_head"], "in model.embed_tokens are frozen.*both tied tables"),
        (["model.lora.target_modules=[embed_tokens,q_proj]"], "Leave them out of model.lora.target_modules"),
    ],
)
def test_new_tokens_that_would_not_be_learnt_are_refused(overrides, message, tmp_path):
    settings = [f"model.path={with_tokenizer(tmp_path, 'llama', 0)[0]}", "model.add_tokens=<a>"]
    with pytest.raises(ConfigError, match=message):
        plan_for(load_config(None, [*settings, *overrides]), 1)
    for both in (
        "{modules_to_save: [embed_tokens, lm_head]}",
        "{modules_to_save: [embed_tokens], ensure_weight_tying: true}",
    ):
        assert plan_for(load_config(None, [*settings, f"model.lora={both}"]), 1)


def test_trained_rows_are_refused_where_peft_would_tie_two_different_tables(published, tmp_path):
    job = Job(published("mistral3"), tmp_path, "train.steps=1", "model.lora.r=2", "model.add_tokens=<a>")
    assert "Set model.overrides.tie_word_embeddings=false" in job.refusal()
    job.run(1, "model.overrides.tie_word_embeddings=false")


@pytest.mark.parametrize(("family", "fields"), [("llama_nf4", {"layers_to_transform": 0}), ("qwen3_5", {})])
def test_an_adapter_that_peft_wrote_merges_to_what_peft_computes(family, fields, published, tmp_path):
    """With a longer tokenizer, whose rows stay the base's. That of Qwen3.5 is of its language model alone."""
    source = published(family, quantised=False)
    text = AutoConfig.from_pretrained(source).get_text_config()
    stock = AutoModelForCausalLM.from_pretrained(source, config=text, dtype=torch.float32)
    targets = ["v_proj"] if fields else "all-linear"
    adapted = get_peft_model(stock, LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **fields))
    adapted.save_pretrained(tmp_path / "adapter")
    (tokenizer := AutoTokenizer.from_pretrained(source)).add_tokens(["<a>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    records = [{key: [*ids, len(tokenizer) - 1, 7] for key, ids in each.items()} for each in RECORDS[:3]]
    export_checkpoint(tmp_path / "adapter", tmp_path / "merged", merge=True, dtype=torch.float32)
    assert stock_loss(load(tmp_path / "merged"), records) == pytest.approx(stock_loss(adapted, records), rel=1e-5)
    with pytest.raises(ConfigError, match="add --merge"):
        export_checkpoint(tmp_path / "adapter", tmp_path / "copy")


def test_a_run_without_checkpoints_does_not_merge_into_another_base(saved_models, tmp_path):
    Job(saved_models / "llama", tmp_path, "train.steps=1", "model.lora.r=2", "output.save_minutes=null").run(1)
    other = tiny_model("llama")
    other.model.embed_tokens.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="does not hold the model"):
        export_checkpoint(tmp_path / "run", tmp_path / "merged", merge=True, base=str(tmp_path / "other"))


def test_frozen_parts_are_exported_as_they_are_stored(saved_models, tmp_path):
    settings = "train.steps=2", "model.freeze=[embed_tokens, 'layers.0', '*norm.weight']", "train.precision=bf16-mixed"
    job = Job(saved_models / "llama", tmp_path, *settings).run(2, stop_after=1).run(2, "parallel.tp=2")
    before, after = stored(saved_models / "llama"), stored(tmp_path / "run/model")
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed == {key for key in before if ".layers.1." in key and "norm" not in key}
    assert "model.freeze was" in job.refusal("model.freeze=auto")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.freeze=mlp,embed_token"], "names embed_token, which matches nothing.*Did you mean embed_tokens"),
        (["model.freeze='*'"], "leaves nothing to train"),
        (["model.add_tokens=[<a>]"], "needs a tokenizer"),
        (["model.lora.trainable_token_indices=[67]"], "token ids below 67"),
        (["output.merge_adapter=true"], "no effect without model.lora"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(overrides, message, saved_models):
    with pytest.raises(ConfigError, match=message):
        plan_for(load_config(None, [f"model.path={saved_models / 'llama'}", *overrides]), 1)
