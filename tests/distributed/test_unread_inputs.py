"""No input of a micro-batch is passed over."""

import pytest
import torch
from torch.nn import functional
from transformers import LlamaForCausalLM

from hyper_parallel import forward_backward
from hyper_parallel.errors import DataError
from tests.distributed.test_step import with_lora
from tests.integration.test_trainer import make_trainer
from tests.support.models import document, micro_batch, perturbed, tiny_config, tiny_model
from tests.support.parity import assert_near, assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.steps import parallel_copy
from tests.support.trainers import collate, launched


class Weighted(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        weights = kwargs.pop("loss_weights", None)
        output = super().forward(input_ids, labels=labels, **kwargs)
        if weights is not None and labels is not None:
            losses = functional.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="none")
            output.loss = (losses * weights[0, 1:]).sum() / (labels[0, 1:] != -100).sum()
        return output


def batch_with(**extras):
    batch = micro_batch([[document(9, 5, seed=0)]])
    return {key: batch[key] for key in ("input_ids", "labels")} | extras


@pytest.mark.parametrize("strategy", [{}, {"cp": 2}, {"pp": 2}], ids=str)
@on_ranks(2)
def test_an_input_that_nobody_reads_is_named(strategy):
    model = parallel_copy(with_lora(tiny_model("llama")), **strategy)
    for name, value in {
        "loss_weights": torch.ones(1, 9),
        "token_type_ids": torch.ones(1, 9, dtype=torch.int64),
        "source": ["web"],
        "num_items_in_batch": 5,
        "seq_idx": torch.tensor([[0] * 4 + [1] * 5]),
        "cu_seq_lens_q": torch.tensor([0, 4, 9]),
    }.items():
        with pytest.raises(DataError, match=f"batch has {name}, (which|but)"):
            forward_backward(model, [batch_with(**{name: value})])


@on_ranks(1)
def test_the_token_types_that_a_tokenizer_adds_are_let_through():
    stock = tiny_model("llama")
    batch = batch_with(token_type_ids=torch.zeros(1, 9, dtype=torch.int64))
    assert_near(forward_backward(parallel_copy(stock), [batch]), stock(**batch).loss)


@on_ranks(1)
def test_document_numbers_that_only_repeat_the_positions_are_let_through():
    stock = tiny_model("llama")
    batch = batch_with(position_ids=torch.tensor([[*range(4), *range(5)]]))
    numbered = batch | {"seq_idx": torch.tensor([[0] * 4 + [1] * 5])}
    assert_near(forward_backward(parallel_copy(stock), [numbered]), forward_backward(parallel_copy(stock), [batch]))


@pytest.mark.parametrize("name", ["token_type_ids", "loss_weights"])
@on_ranks(1)
def test_an_input_that_a_layer_or_the_models_own_loss_reads_counts(name):
    stock = tiny_model("gpt2") if name == "token_type_ids" else perturbed(lambda: Weighted(tiny_config("llama")))
    model, batch = parallel_copy(stock), batch_with(**{name: torch.arange(9)[None]})
    expected = stock(**batch).loss
    expected.backward()
    assert_near(forward_backward(model, [batch]), expected)
    assert_same_gradients(model, stock)


def collate_with_weights(records):
    batch = collate(records)
    return batch | {"loss_weights": torch.ones_like(batch["labels"])}


class OwnLoss:
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, inputs, *args, **kwargs) * inputs["loss_weights"].float().mean()


@on_ranks(1)
def test_the_trainer_names_it_too_unless_its_loss_is_the_users(tmp_path):
    settings = {"given": {"data_collator": collate_with_weights}, "max_steps": 1}
    with launched(), pytest.raises(DataError, match="has loss_weights, which LlamaForCausalLM does not read"):
        make_trainer(tmp_path, **settings).train()
    with launched():
        assert make_trainer(tmp_path, mixin=OwnLoss, **settings).train().training_loss > 0


def test_a_wrapper_of_the_users_reads_what_its_forward_names():
    from hyper_parallel.models.analysis.inputs import refuse_unread

    class Wrapper(torch.nn.Module):
        def forward(self, input_ids, rewards):
            return self.inner(input_ids).logits * rewards

    model = Wrapper()
    model.inner = tiny_model("llama")
    with pytest.raises(DataError, match="has returns, which"):
        refuse_unread(model, dict.fromkeys(["input_ids", "rewards", "returns"], 1))
