"""Models, as people have them on disk, that are read rightly or refused with their cause."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from hyper_parallel.auto_parallel import estimate
from hyper_parallel.blueprint import plan_for
from hyper_parallel.config import load_config
from hyper_parallel.errors import ModelError
from tests.support.logs import warnings_heard
from tests.support.models import tiny_model
from tests.support.steps import blueprint_of

NORM = "model.norm.weight"


@pytest.fixture
def folder(saved_models, tmp_path):
    return shutil.copytree(saved_models / "llama", tmp_path / "model")


def edit_config(folder, encoding="utf-8", **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields), encoding=encoding)


def plan_of_folder(folder, *overrides):
    return plan_for(load_config(None, [f"model.path={folder}", *overrides]), 1)


def write_index(folder, name, **others):
    keys = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(keys, name) | others}))


def test_an_adapter_in_the_models_folder_is_refused_unless_it_is_named(folder):
    get_peft_model(tiny_model("llama"), LoraConfig(r=2)).save_pretrained(folder)
    for command in (plan_of_folder, blueprint_of):
        with pytest.raises(ModelError, match=r"adapter_config\.json.*set model\.adapter="):
            command(folder)
    assert any("lora_A" in name for name in plan_of_folder(folder, f"model.adapter={folder}").parameters)


def test_a_dropout_that_is_no_probability_is_refused_unless_overridden(folder):
    with pytest.raises(ModelError, match=r"attention_dropout=2.*not a probability"):
        plan_of_folder(folder, "model.overrides.attention_dropout=2")
    edit_config(folder, attention_dropout=-0.1)
    with pytest.raises(ModelError, match=r"attention_dropout=-0.1"):
        blueprint_of(folder)
    assert blueprint_of(folder, "model.overrides.attention_dropout=0.1").model.config.attention_dropout == 0.1


def test_weight_files_that_are_not_read_are_named(folder):
    save_file({"v_head.weight": torch.ones(2)}, folder / "value_head.safetensors")
    with warnings_heard() as heard:
        blueprint_of(folder)
    assert ["also holds value_head.safetensors" in message for message in heard] == [True]


def test_the_weights_that_the_config_names_are_the_ones_read(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {NORM: tensors[NORM] + 1}, folder / "tuned.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert blueprint_of(folder).source.tensors[NORM].whole().equal(tensors[NORM] + 1)


def test_scaled_codes_are_not_taken_for_weights(folder):
    tensors, layer = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj"
    codes = tensors[f"{layer}.weight"].to(torch.float8_e4m3fn)
    save_file(
        tensors | {f"{layer}.weight": codes, f"{layer}.weight_scale": torch.ones(())}, folder / "model.safetensors"
    )
    with pytest.raises(ModelError, match=r"is quantised.*weight_scale"):
        blueprint_of(folder)


@pytest.mark.parametrize("name", ["../outside.safetensors", "a/../../outside.safetensors", "{}/outside.safetensors"])
def test_an_index_cannot_point_outside_its_folder(name, folder):
    (folder / "a").mkdir()
    write_index(folder, name.format(folder.parent))
    with pytest.raises(ModelError, match="outside the model's folder"):
        blueprint_of(folder)


def test_a_shard_may_be_a_link_as_in_the_hubs_cache(folder):
    write_index(folder, "shard.safetensors")
    (folder / "shard.safetensors").symlink_to("../outside.safetensors")
    assert blueprint_of(folder).source.tensors[NORM].whole().equal(tiny_model("llama").model.norm.weight)


@pytest.mark.parametrize("entry", [None, 3, "", ["shard.safetensors"]])
def test_an_index_entry_that_is_no_name_is_named(entry, folder):
    write_index(folder, "shard.safetensors", **{NORM: entry})
    with pytest.raises(ModelError, match=f"{NORM} has .* for its file"):
        blueprint_of(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_gives_the_same_model(encoding, folder):
    clean = blueprint_of(folder, "model.overrides.rms_norm_eps=0.1").source.stock.config.to_dict()
    edit_config(folder, encoding)
    assert blueprint_of(folder, "model.overrides.rms_norm_eps=0.1").source.stock.config.to_dict() == clean


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pad_token_id": 67}, "pad_token_id=67 is outside the vocabulary"),
        ({"hidden_act": "Silu"}, "hidden_act=Silu is unknown to transformers, which has silu"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 does not divide num_attention_heads=4"),
        ({"num_key_value_heads": 8}, "num_key_value_heads=8 does not divide"),
        ({"num_key_value_heads": 0}, "num_key_value_heads=0 is not a size"),
        ({"intermediate_size": -4}, "intermediate_size=-4 is not a size"),
        ({"rope_parameters": {"rope_type": "yran", "rope_theta": 1e4}}, "rope_type=yran is unknown"),
        ({"head_dim": 5}, "head_dim|must match the size"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers=1000000, and the limit is 1,024 layers"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_plan_and_estimate(fields, cause, folder):
    edit_config(folder, **fields)
    with pytest.raises(ModelError, match=cause):
        plan_of_folder(folder)
    with pytest.raises(ModelError, match=cause):
        estimate(load_config(None, [f"model.path={folder}"]))


def test_more_experts_for_a_token_than_there_are_is_refused(saved_models):
    with pytest.raises(ModelError, match="fails in its own forward"):
        plan_of_folder(saved_models / "mixtral", "model.overrides.num_experts_per_tok=4")


@pytest.mark.parametrize("override", ["num_hidden_layers=1000000000", "num_local_experts=1000000"])
def test_an_override_past_a_limit_is_refused(override, saved_models):
    with pytest.raises(ModelError, match=f"{override}, and the limit is"):
        plan_of_folder(saved_models / "mixtral", f"model.overrides.{override}")
