"""What a plan says that a model is made of."""

import json
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.models.llama.modeling_llama import LlamaMLP

from hyper_parallel.distributed import Plan
from hyper_parallel.distributed.planning.planner import with_anatomy
from hyper_parallel.models.analysis import sequence_mixers
from tests.distributed.test_planner import on_meta, plan, shrunk
from tests.distributed.test_step import with_lora
from tests.support.models import tiny_config, tiny_model


def mixers_of(model):
    blocks = plan(model).anatomy.blocks.values()
    return [None if block.mixers is None else {each.name: each.kind for each in block.mixers} for block in blocks]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", [{"attn": "attention"}]),
        ("bloom", [{"self_attention": "attention"}]),
        ("mixtral", [{"self_attn": "attention"}]),
        ("mamba", [{"mixer": "recurrence"}]),
        ("lfm2", [{"conv": "convolution"}, {"self_attn": "attention"}]),
        ("qwen3_next", [{"linear_attn": "recurrence"}, {"self_attn": "attention"}]),
        ("nemotron_h", [{"mixer": "recurrence"}, {"mixer": "attention"}, {}]),
    ],
)
def test_the_mixers_of_each_kind_of_block(family, expected):
    found = mixers_of(on_meta(family if len(expected) == 1 else shrunk(family)))
    assert set(map(str, found)) == set(map(str, expected))


class Shifting(LlamaMLP):
    def forward(self, x):
        return super().forward(x + nn.functional.pad(x, (0, 0, 1, -1)))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = nn.Linear(24, 24)

    def forward(self, hidden, **_):
        return self.self_attn(hidden).cumsum(1)


def test_mixers_are_measured_and_not_known_by_name():
    model = tiny_model("llama", hidden_size=24)
    model.model.layers[0].mlp = Shifting(model.config)
    assert mixers_of(model) == [{"self_attn": "attention", "mlp": "convolution"}, {"self_attn": "attention"}]
    model.model.layers = nn.ModuleList([Averaging()])
    assert mixers_of(model) == [{"": "recurrence"}]


def test_modules_that_are_built_alike_run_once():
    with mock.patch.object(sequence_mixers, "_kind_of", wraps=sequence_mixers._kind_of) as tried:
        assert len(mixers_of(on_meta("llama", num_hidden_layers=5))) == 5
    assert tried.call_count == 3  # attention, the MLP and a norm


def test_a_model_that_cannot_be_traced_has_all_but_its_mixers():
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    assert mixers_of(model) == [None, None]
    assert plan(model).anatomy.head == "lm_head"


def test_towers_and_heads():
    anatomy = plan(on_meta(shrunk("gemma3"))).anatomy
    assert (anatomy.language_model, anatomy.towers) == ("model.language_model", ("model.vision_tower",))
    assert (anatomy.head, anatomy.extra_heads) == ("lm_head", ())
    with torch.device("meta"):
        anatomy = plan(AutoModelForSequenceClassification.from_config(tiny_config("llama"))).anatomy
    assert (anatomy.language_model, anatomy.towers, anatomy.head, anatomy.extra_heads) == (
        "model",
        (),
        None,
        ("score",),
    )


def test_names_are_those_under_adapters():
    model = with_lora(tiny_model("llama"))
    made = plan(model)
    assert made.anatomy.stock_in(model) is model.get_base_model()
    assert made.anatomy.head_in(model) is model.get_output_embeddings()
    assert tuple(made.anatomy.blocks) == made.blocks


def test_a_plan_that_was_stored_without_it_gets_it():
    model = on_meta("llama")
    made = plan(model, tp=2)
    stored = json.loads(made.to_json())
    assert stored.pop("anatomy")["blocks"]["model.layers.1"] == {"mixers": [{"name": "self_attn", "kind": "attention"}]}
    assert with_anatomy(Plan.model_validate(stored), model) == made
