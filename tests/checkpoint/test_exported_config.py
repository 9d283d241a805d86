"""What the config of an export says, and what an export refuses to hold."""

import json
import math
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.huggingface.folder import HubFolder
from hyper_parallel.errors import RunError
from tests.support.logs import warnings_heard
from tests.support.models import tiny_model
from tests.support.steps import blueprint_of

ROPE = "rope_parameters: {rope_type: linear, factor: 4.0}"


def export(blueprint, folder, dtype=None):
    source = blueprint.source
    content = HubFolder(source, source.stock.state_dict(), {}, dtype)
    content.write(
        folder, blueprint.model, lambda name, dtype: source.tensors[name].whole().to(dtype), Description(source).files
    )
    return json.loads((folder / "config.json").read_text())


def test_only_overrides_that_change_the_model_reach_the_export(saved_models, tmp_path):
    training = "use_cache: false, attention_dropout: 0.2, output_router_logits: false, router_aux_loss_coef: 0.1"
    blueprint = blueprint_of(
        saved_models / "mixtral", f"model.overrides={{{training}, router_jitter_noise: 0.1, {ROPE}}}"
    )
    expected = json.loads((saved_models / "mixtral/config.json").read_text())
    expected["rope_parameters"] |= {"rope_type": "linear", "factor": 4.0}
    assert export(blueprint, tmp_path / "export") == expected
    assert blueprint.model.config.attention_dropout == 0.2


@pytest.mark.parametrize(("overrides", "lasts"), [(ROPE, True), ("attention_dropout: 0.1", False)])
def test_an_adapter_comes_with_the_config_that_its_base_needs(overrides, lasts, saved_models):
    blueprint = blueprint_of(saved_models / "llama", f"model.overrides={{{overrides}}}", "model.lora.r=2")
    with warnings_heard() as heard:
        files = Description(blueprint.source, blueprint.config.model.lora).files
    assert ["rope_parameters.factor" in message for message in heard] == [True] * lasts
    assert ('"factor": 4.0' in files.get("base_config/config.json", b"").decode()) == lasts


@pytest.mark.parametrize(
    ("family", "claim"), [("deepseek_v3", "num_nextn_predict_layers"), ("qwen3", "mtp_num_hidden_layers")]
)
def test_a_config_never_claims_prediction_layers_that_the_export_lacks(family, claim, tmp_path):
    tiny_model(family, **{claim: 1}).save_pretrained(tmp_path / "source")
    fields = export(blueprint_of(tmp_path / "source"), tmp_path / "export")
    assert {value for name, value in fields.items() if "mtp" in name or "nextn" in name} == {0}
    assert getattr(AutoConfig.from_pretrained(tmp_path / "export"), claim) == 0

    weights = tmp_path / "source/model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.ones(2)}, weights)
    assert export(blueprint_of(tmp_path / "source"), tmp_path / "whole")[claim] == 1
    assert load_file(tmp_path / "whole/model.safetensors")["mtp.fc.weight"].tolist() == [1, 1]


@pytest.mark.parametrize(("value", "dtype"), [(math.nan, None), (-math.inf, None), (1e5, torch.float16)])
def test_no_export_holds_a_value_that_is_not_finite(value, dtype, tmp_path):
    model = tiny_model("llama")
    model.model.norm.weight.data[3] = value
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(RunError, match=r"model\.norm\.weight is not finite"):
        export(blueprint_of(tmp_path / "source"), tmp_path / "export", dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_generation_config_with_a_byte_order_mark_is_exported_without(saved_models, tmp_path):
    folder = shutil.copytree(saved_models / "llama", tmp_path / "source")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 5]}', encoding="utf-8-sig")
    assert json.loads(Description(blueprint_of(folder).source).files["generation_config.json"].decode()) == {
        "eos_token_id": [2, 5]
    }


@pytest.mark.parametrize("error", [OSError(27, "File too large"), Exception("File too large (os error 27)")])
def test_a_failed_write_of_the_tokenizer_names_its_cause(error, saved_models):
    tokenizer = mock.Mock(**{"save_pretrained.side_effect": error})
    with pytest.raises(RunError, match=r"tokenizer could not be written.*File too large.*TMPDIR"):
        _ = Description(blueprint_of(saved_models / "llama").source, tokenizer=tokenizer).files
