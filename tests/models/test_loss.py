"""The chunked loss equals the model's own, or steps aside and says so."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BartConfig, BartForCausalLM, LlamaForCausalLM

from hyper_parallel import forward_backward
from hyper_parallel.config import MemoryConfig
from hyper_parallel.core.communication.collectives import all_ranks, reduce_over
from hyper_parallel.models.analysis.probe import probe
from hyper_parallel.models.heads import chunks
from hyper_parallel.models.heads.cross_entropy import LogitTransform, VocabularyRange, linear_cross_entropy
from hyper_parallel.platform import get_platform
from tests.support.logs import warnings_heard
from tests.support.models import VOCABULARY, document, micro_batch, perturbed, tiny_config, tiny_model
from tests.support.parity import assert_near, assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, parallel_copy


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.3), LogitTransform(2.0, cap=1.5)], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 700])
@on_ranks(1, 3)
def test_chunks_and_vocabulary_ranges_add_up_to_the_plain_loss(tokens, transform):
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((tokens, 8), (11, 8), (11,)))
    targets = torch.randint(11, (tokens,))
    expected = functional.cross_entropy(transform(functional.linear(hidden, weight, bias)), targets, reduction="sum")

    own = torch.arange(11).tensor_split(dist.get_world_size())[dist.get_rank()]
    vocabulary = VocabularyRange(
        int(own[0]),
        lambda tensor: reduce_over(tensor, all_ranks(), dist.ReduceOp.MAX),
        lambda tensor: reduce_over(tensor, all_ranks()),
    )
    loss = linear_cross_entropy(hidden, weight[own], bias[own], targets, transform, vocabulary)
    assert_near(loss, expected)
    gradients = (torch.autograd.grad(3 * each, (hidden, weight, bias)) for each in (loss, expected))
    for name, ours, theirs in zip(("hidden", "weight", "bias"), *gradients, strict=True):
        assert_near(ours if name == "hidden" else reduce_over(ours, all_ranks()), theirs, name)


@pytest.mark.parametrize(
    ("family", "scale", "cap", "packs"),
    [
        ("llama", 1, None, True),
        ("gemma2", 1, 0.4, True),
        ("granite", 1 / 3, None, True),
        ("cohere", 0.25, None, True),
        ("phi", 1, None, True),
        ("mixtral", 1, None, True),
        ("bloom", 1, None, False),
        ("mamba", 1, None, False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_finds_what_a_model_does(family, scale, cap, packs, dtype):
    model, random_state = tiny_model(family).to(dtype), torch.get_rng_state()
    behaviour = probe(model, get_platform("cpu"))
    assert (behaviour.transform.scale, behaviour.transform.cap) == (pytest.approx(scale), pytest.approx(cap))
    assert (behaviour.loss_is_cross_entropy, behaviour.is_causal, behaviour.separates_documents) == (True, True, packs)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert all(param.grad is None for param in model.parameters())


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.size(-1) == VOCABULARY:
            self.numel = max(self.numel, result.numel())
        return result


@pytest.mark.parametrize(("loss", "tokens_at_once"), [("chunked", 32), ("full", 200)])
@pytest.mark.parametrize("plain_head", [True, False])
@on_ranks(1)
def test_the_full_logits_never_exist(plain_head, loss, tokens_at_once):
    stock = tiny_model("gemma2", tie_word_embeddings=False)
    if not plain_head:
        stock.lm_head = nn.Sequential(stock.lm_head)
    model = parallel_copy(stock, MemoryConfig(loss=loss))
    with mock.patch.dict(chunks._CHUNK_TOKENS, cpu=32):
        assert_matches(model, stock, lambda step: [[document(200, 150, step)]], steps=1)
        with LargestTensor() as largest:
            forward_backward(model, [micro_batch([[document(200, 150, 0)]])])
    assert largest.numel == tokens_at_once * VOCABULARY


class Unusual(LlamaForCausalLM):
    def __init__(self, config, quirk):
        super().__init__(config)
        self.quirk, self.late_bias = quirk, nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, input_ids, position_ids=None, labels=None, **keywords):
        output = super().forward(input_ids, position_ids=position_ids, **keywords)
        if self.quirk == "bias after the head":
            output.logits = output.logits + self.late_bias
        if self.quirk == "banned token":
            output.logits = output.logits.index_fill(-1, torch.tensor(2), -1e4)
        if labels is None:
            return output
        loss = self.loss_function(output.logits, labels, VOCABULARY)
        if self.quirk == "z-loss" and self.training:
            loss = loss + 1e-4 * output.logits.logsumexp(-1).square().mean()
        return type(output)(loss=loss, logits=output.logits)


@pytest.mark.parametrize("quirk", ["bias after the head", "banned token", "z-loss"])
@on_ranks(2)
def test_a_model_that_chunks_cannot_follow_keeps_its_own_loss(quirk):
    stock, batch = Unusual(tiny_config("llama"), quirk), micro_batch([[document(9, 5, seed=0)]])
    model = parallel_copy(stock)
    with warnings_heard() as heard:
        loss = forward_backward(model, [batch])
    assert ["full logits" in message for message in heard] == [True][dist.get_rank() :]
    expected = stock(**batch).loss
    expected.backward()
    assert_near(loss, expected)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("loss", ["chunked", "full"])
@on_ranks(2)
def test_a_model_whose_own_loss_does_not_shift_labels(loss):
    config = BartConfig(
        vocab_size=VOCABULARY, d_model=16, decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=16, dropout=0.0
    )
    stock = perturbed(lambda: BartForCausalLM(copy.deepcopy(config)))
    assert_matches(parallel_copy(stock, MemoryConfig(loss=loss)), stock, steps=1)


class PacksOnlySingleRows(LlamaForCausalLM):
    """As transformers does with flash attention."""

    def forward(self, input_ids, position_ids=None, attention_mask=None, **keywords):
        mask = torch.ones_like(input_ids) if len(input_ids) > 1 else attention_mask
        return super().forward(input_ids, position_ids=position_ids, attention_mask=mask, **keywords)


@on_ranks(1)
def test_packed_rows_run_alone_if_the_kernel_needs_that():
    stock = perturbed(lambda: PacksOnlySingleRows(tiny_config("llama")))
    assert_matches(parallel_copy(stock), stock, steps=1, size=3)
