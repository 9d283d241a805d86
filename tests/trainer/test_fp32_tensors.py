"""Tensors that a model keeps in fp32 stay so, where `from_pretrained` says which they are."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from hyper_parallel import Run
from hyper_parallel.checkpoint.saved import Checkpoint
from tests.support.models import VOCABULARY, perturbed, tiny_config
from tests.support.ranks import run_on_ranks
from tests.support.runs import settings, write_records


def config_of(family):
    if family == "deepseek_v3":  # it lists a parameter and a buffer
        return tiny_config(family)
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    linear = {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": None, "eos_token_id": 2}
    return AutoConfig.for_model(family, **sizes | linear | tokens)  # it lists none, and makes A_log so


def in_fp32(tensors):
    return {name for name, each in tensors.items() if each.dtype == torch.float32}


def computed_in_fp32(overrides):
    seen = {}

    def note(prefix):
        return lambda module, *_: seen.update([*module.named_parameters(prefix), *module.named_buffers(prefix)])

    with Run(None, overrides) as run:
        for name, module in run.model.named_modules():
            if name.endswith(("mlp", "linear_attn")):
                module.register_forward_hook(note(name))
        run.fit()
    return in_fp32(seen)


@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
@pytest.mark.parametrize("family", ["deepseek_v3", "olmo_hybrid"])
@pytest.mark.one_case_in(8)
def test_they_are_computed_with_checkpointed_and_exported_in_fp32(family, precision, init, tmp_path):
    perturbed(lambda: AutoModelForCausalLM.from_config(config_of(family))).save_pretrained(tmp_path / "exact")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "exact", dtype=torch.bfloat16)
    stock.save_pretrained(tmp_path / "model")
    kept = in_fp32(stock.state_dict())
    assert kept
    write_records(tmp_path / "train.jsonl")
    own = [f"train.precision={precision}", f"model.init={init}", "train.steps=2", "output.save_every=2"]
    by_rank = run_on_ranks(2, computed_in_fp32, overrides=settings(tmp_path / "model", tmp_path, *own))
    assert by_rank == [kept, kept]

    saved = Checkpoint(tmp_path / "run/checkpoints/step-2").tensors("weights")
    assert in_fp32(saved) == (kept if precision == "bf16" else set(saved))
    source, exported = (load_file(tmp_path / each / "model.safetensors") for each in ("model", "run/model"))
    assert in_fp32(exported) == in_fp32(source) == kept
    for name in kept:
        assert exported[name].equal(saved[name].whole())
        if init == "pretrained":  # two steps at the default rate, which bf16 could not show
            assert (exported[name] - source[name]).abs().max() < 5e-5
            assert exported[name].equal(source[name]) == name.endswith("correction_bias")
