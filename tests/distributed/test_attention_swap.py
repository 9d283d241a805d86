"""`apply_attention_swap`, on plain and stock models."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from hyper_parallel.core.activation_memory import CheckpointPolicy, SwapManager
from hyper_parallel.distributed.attention_swap import (
    apply_attention_swap,
    attention_swap_policy,
    validate_attention_swap,
)
from tests.support.activations import assert_identical, late_copies, started, swapping_small_tensors, take_gradients
from tests.support.models import document, tiny_model
from tests.support.ranks import on_ranks
from tests.support.steps import parallel_copy


def large():
    return torch.zeros(512, 512, requires_grad=True) * 1


@pytest.mark.parametrize(
    ("make", "is_swapped"),
    [
        (large, True),
        (lambda: large().t(), True),
        (lambda: large().detach(), False),
        (lambda: large().flatten(), False),
        (lambda: large()[1:].clone(), False),
        (lambda: large().repeat(2, 1)[:512], False),
        (lambda: large()[0].expand(512, 512), False),
    ],
    ids=["1 MiB", "transposed", "no grad", "1-D", "small", "slice", "expanded"],
)
def test_the_policy(make, is_swapped):
    assert attention_swap_policy(make()) is (CheckpointPolicy.MUST_SWAP if is_swapped else CheckpointPolicy.MUST_SAVE)


class Layer(nn.Module):
    def __init__(self, attention=None):
        super().__init__()
        self.self_attn = attention or nn.Sequential(nn.Linear(512, 512), nn.Tanh())

    def forward(self, x):
        return x + self.self_attn(x)


def nested_with_a_shared_module():
    first = Layer()
    return nn.Sequential(first, nn.Sequential(nn.Sequential(Layer()), Layer(first.self_attn)), Layer())


def gradients_of(model):
    model(torch.linspace(-1, 1, 512 * 512).view(512, 512).requires_grad_()).square().mean().backward()
    return take_gradients(model)


def test_modules_at_any_depth_are_wrapped_once_and_chained_in_order():
    stock = nested_with_a_shared_module()
    model = copy.deepcopy(stock)
    assert apply_attention_swap(apply_attention_swap(model, "attention"), "attention") is model
    assert model[0].self_attn is model[1][1].self_attn
    assert list(model.state_dict()) == list(stock.state_dict())
    with late_copies():
        assert_identical(gradients_of(model), gradients_of(stock))
    layers = SwapManager.of(model[0].self_attn).layers
    assert [layer.next for layer in layers] == [*layers[1:], None]
    assert [layer.swapped_bytes / 2**20 for layer in layers] == [4, 2, 0]  # called twice, once, and last


def test_a_compiled_attention_module_still_swaps():
    stock = nn.Sequential(Layer(), Layer())
    model = copy.deepcopy(stock)
    for layer in model:
        layer.self_attn.forward = torch.compile(layer.self_attn.forward, backend="aot_eager")
    assert_identical(gradients_of(apply_attention_swap(model, "attention")), gradients_of(stock))
    assert SwapManager.of(model[0].self_attn).swapped_bytes == 2 * 2**20


def is_untouched(model):
    return not any("forward" in vars(module) for module in model.modules())


def test_none_changes_nothing():
    model = nested_with_a_shared_module()
    assert apply_attention_swap(model, "none") is model
    assert is_untouched(model)


def test_a_failure_midway_leaves_the_model_as_it_was():
    model = nested_with_a_shared_module()
    failing = mock.patch.object(SwapManager, "set_forward_prefetch_layer", side_effect=[None, MemoryError])
    with failing, pytest.raises(MemoryError):
        apply_attention_swap(model, "attention")
    assert is_untouched(model)


@pytest.mark.parametrize("build", [lambda: nn.Sequential(nn.Linear(2, 2)), lambda: tiny_model("mamba")])
def test_a_model_without_attention_is_named(build):
    model = build()
    with pytest.raises(ValueError, match=f"{type(model).__name__} has no attention module"):
        apply_attention_swap(model, "attention")


@pytest.mark.parametrize(
    ("family", "prepare"),
    [("llama", "stock"), ("llama", "checkpointed"), ("gpt2", "stock"), ("gpt2", "parallel"), ("bloom", "stock")],
)
@on_ranks(1)
def test_stock_models_with_attention_under_any_name(family, prepare):
    def run(model):
        torch.manual_seed(1)
        ids = torch.tensor([document(16, 16, seed=0)["input_ids"]])
        model(input_ids=ids, labels=ids).loss.backward()
        return take_gradients(model)

    stock = tiny_model(family, **{"attn_pdrop" if family == "gpt2" else "attention_dropout": 0.3}, use_cache=False)
    model = parallel_copy(stock) if prepare == "parallel" else copy.deepcopy(stock)
    if prepare == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with late_copies() as log, swapping_small_tensors():
        assert_identical(run(apply_attention_swap(model, "attention")), run(stock))
    assert len(started(log)) == 2


def test_only_an_unknown_mode_is_refused():
    for checkpointing in (None, "off", "selective", "full"):
        validate_attention_swap("attention", activation_checkpoint=checkpointing, enable_compile=True, pp_size=4)
    for refuse in (validate_attention_swap, lambda mode: apply_attention_swap(Layer(), mode)):
        with pytest.raises(ValueError, match=r"activation_swap='mlp' is not a mode\. Use 'none' or 'attention'"):
            refuse("mlp")
