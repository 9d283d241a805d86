"""Under tp, what a rank has alone is dropped by a stream of its own, and what all have by one that they share."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.config import MemoryConfig
from tests.codegen.test_generated_training import generated_copy
from tests.distributed.test_compile import ROWS, compiled, graphs_compiled_by
from tests.distributed.test_memory import step_of
from tests.distributed.test_step import with_lora
from tests.support.activations import assert_identical
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.steps import parallel_copy


def noisy(family):
    if family == "lora":
        return with_lora(tiny_model("llama"), lora_dropout=0.3)
    if family == "latent":
        return with_lora(tiny_model("deepseek_v3", first_k_dense_replace=2, attention_dropout=0.3), lora_dropout=0.3)
    fields = {
        "gpt2": {"resid_pdrop": 0.3, "embd_pdrop": 0.3, "attn_pdrop": 0.3},
        "phi3": {"resid_pdrop": 0.3, "attention_dropout": 0.3},
        "opt": {"dropout": 0.3, "attention_dropout": 0.3},
    }
    return tiny_model(family, **fields[family])


def of_both_ranks(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    return both


def with_equal_heads(blocks=2):
    """Both ranks' heads compute the same, so only dropout can tell them apart."""
    stock = tiny_model("llama", attention_dropout=0.5, num_key_value_heads=4, num_hidden_layers=blocks)
    attention = stock.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        layer.weight.data[12:] = layer.weight.data[:12]
    return stock


def heads_differ(step):
    """The gradient of the row-parallel layer shows its inputs, which are the heads' results."""
    return not torch.equal(*of_both_ranks(step["model.layers.0.self_attn.o_proj.weight"]))


@pytest.mark.parametrize("is_generated", [False, True])
@on_ranks(2)
def test_heads_on_different_ranks_drop_differently(is_generated, tmp_path):
    stock = with_equal_heads()
    model = generated_copy(tmp_path, stock, "parallel.tp=2") if is_generated else parallel_copy(stock, tp=2)
    for is_training in (False, True):
        assert heads_differ(step_of(model.train(is_training), ROWS[:1])[0]) == is_training


@pytest.mark.parametrize(
    ("family", "sp", "split"),
    [
        ("lora", False, ("o_proj", "down_proj")),
        ("latent", False, ("o_proj", "down_proj")),
        ("gpt2", False, ()),
        ("phi3", True, ("resid_attn_dropout", "resid_mlp_dropout")),
    ],
)
@on_ranks(2)
def test_only_split_activations_have_their_own_masks(family, sp, split):
    model, draws = parallel_copy(noisy(family), tp=2, sp=sp), {}
    step_of(model, ROWS[:1])
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and module.p:
            module.register_forward_hook(lambda *_, name=name: draws.update({name: torch.rand(2).tolist()}))
    step_of(model, ROWS[:1])
    first, second = of_both_ranks(draws)
    assert len(set(map(tuple, first.values()))) == len(first) > 2
    assert {name for name in first if first[name] != second[name]} == {
        name for name in first if any(part in name for part in split)
    }


@pytest.mark.parametrize(("family", "sp"), [("opt", False), ("phi3", True), ("latent", False)])
@on_ranks(2)
@pytest.mark.one_case_in(3)
def test_recomputation_draws_the_same_and_whole_parameters_stay_alike(family, sp):
    stock = noisy(family)
    model = parallel_copy(stock, tp=2, sp=sp)
    expected, _ = step_of(model, ROWS[:2])
    for recompute in ("full", "selective", ["attention", "norm"]):
        actual, _ = step_of(parallel_copy(stock, MemoryConfig(recompute=recompute), tp=2, sp=sp), ROWS[:2])
        assert_identical(actual, expected)
    shapes = {name: param.shape for name, param in stock.named_parameters()}
    whole = {name: value for name, value in expected.items() if name in shapes and value.shape == shapes[name]}
    assert_identical(*of_both_ranks(whole))


@pytest.mark.one_case_in(2)
@on_ranks(2)
def test_compiled_blocks_drop_differently_share_their_graphs_and_draw_the_same_when_recomputed():
    with graphs_compiled_by() as graphs:
        model = compiled(with_equal_heads(), {"tp": 2})
        expected, _ = step_of(model, ROWS[:1])
        actual, _ = step_of(compiled(with_equal_heads(), {"tp": 2}, recompute="full"), ROWS[:1])
        count = graphs.call_count
        step_of(compiled(with_equal_heads(blocks=4), {"tp": 2}), ROWS[:1])
        assert graphs.call_count == count
    assert_identical(actual, expected)
    assert heads_differ(expected)
