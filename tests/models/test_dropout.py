"""`objective.disable_dropout` reaches all of the stock model's dropout, and nothing else."""

import json

import pytest
import torch

from hyper_parallel import save_pretrained
from hyper_parallel.checkpoint.description import Description
from tests.support.models import tiny_config
from tests.support.ranks import on_ranks
from tests.support.steps import blueprint_of

RATES = {
    "llama": {"attention_dropout": 0.5},
    "gpt2": {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5},
    "opt": {"dropout": 0.5, "attention_dropout": 0.5},
    "bloom": {"hidden_dropout": 0.5, "attention_dropout": 0.5},
}


def is_random(model):
    ids = torch.arange(3, 20)[None]
    with torch.no_grad():
        return not model(input_ids=ids).logits.equal(model(input_ids=ids).logits)


@pytest.mark.parametrize("family", RATES)
@on_ranks(1)
def test_the_model_trains_without_dropout_and_is_saved_with_it(family, tmp_path):
    tiny_config(family, **RATES[family]).save_pretrained(tmp_path)
    assert is_random(blueprint_of(tmp_path, "model.init=random").build())
    blueprint = blueprint_of(tmp_path, "model.init=random", "objective.name=simpo")
    model = blueprint.build()
    assert model.training
    assert not is_random(model)
    save_pretrained(model, tmp_path / "saved")
    for text in (Description(blueprint.source).files["config.json"], (tmp_path / "saved/config.json").read_text()):
        assert RATES[family].items() <= json.loads(text).items()


@on_ranks(1)
def test_adapters_keep_their_dropout(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    lora = "model.lora.dropout=0.5", "model.lora.init_lora_weights=false"
    assert is_random(blueprint_of(tmp_path, "model.init=random", "objective.name=simpo", *lora).build())
