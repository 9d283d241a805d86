"""A pair's prompt is computed once where that gives what each document gives alone, and otherwise twice."""

import copy
import random
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from transformers.masking_utils import chunked_causal_mask_function, sliding_window_causal_mask_function

from hyper_parallel import forward_backward, plan_of
from hyper_parallel.batch import Batch
from hyper_parallel.batch.folding import fold
from hyper_parallel.config import MemoryConfig
from hyper_parallel.core.attention import tiles
from hyper_parallel.core.attention.documents import attend_within
from hyper_parallel.core.communication.collectives import all_ranks, reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.apply import probe_on_ranks
from hyper_parallel.distributed.context_parallel.apply import SplitAttention
from hyper_parallel.distributed.context_parallel.sequence import Sequence
from hyper_parallel.models.language_model import LanguageModel
from hyper_parallel.models.mixers.by_document import make_mask
from hyper_parallel.models.mixers.split_rows import Attention
from hyper_parallel.models.packing import why_prompts_repeat
from hyper_parallel.objectives import DPO, ORPO, Outputs, SimPO
from hyper_parallel.objectives.base import batch_for
from hyper_parallel.platform import get_platform
from tests.distributed.test_attention import context_groups, dense_attention
from tests.distributed.test_compile import compiled, graphs_compiled_by
from tests.distributed.test_objectives import LAYOUTS
from tests.distributed.test_row_length import MODELS as BY_LENGTH
from tests.kernels.test_falling_back import in_bf16
from tests.support.activations import swapping_small_tensors
from tests.support.kernels import planted
from tests.support.logs import warnings_heard
from tests.support.models import FAMILIES, document, micro_batch, stock_losses, tiny_model
from tests.support.parity import assert_near, assert_rounded_alike, assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.steps import parallel_copy


def pair(prompt, chosen, rejected, seed=0, alike=0):
    """Of these lengths. The answers start with `alike` more tokens that both have."""
    start = document(prompt + alike, alike, seed)
    ends = document(chosen, chosen, seed + 100), document(rejected, rejected, seed + 200)
    return [{key: start[key] + end[key] for key in start} for end in ends]


PAIRS = [pair(9, 3, 6), pair(1, 4, 2, 1), pair(6, 1, 1, 2, alike=2), pair(13, 7, 2, 3), pair(5, 2, 9, 4)]
SHARED = 8 + 0 + 5 + 12 + 4
TOKENS = sum(len(each["input_ids"]) for both in PAIRS for each in both)
PACKED = [[PAIRS[0] + PAIRS[1], PAIRS[2]], [PAIRS[3]], [PAIRS[4]]]
"""Micro-batches, and the documents of each row."""
PADDED = [[[each] for both in some for each in both] for some in (PAIRS[:3], PAIRS[3:4], PAIRS[4:])]


def stock_backward(stock, objective, micro_batches):
    """Each document runs alone, and the formula gets them all at once."""
    rows = [row for each in micro_batches for row in each]
    documents = [each for row in rows for each in row]
    batch, logprobs = batch_for(objective, micro_batch([[each] for each in documents])), []
    for each in documents:
        ids = torch.tensor([each["input_ids"]], device=stock.device)
        stock(input_ids=ids[:, :1])  # some rotary tables remember the longest row
        own = stock(input_ids=ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        logprobs.append(functional.pad(own, (1, batch.input_ids.size(1) - ids.size(1))).cpu())
    loss, _ = objective.loss(Outputs(logprobs=torch.stack(logprobs) * batch.labelled), batch, objective.counts(batch))
    balance = stock_losses(stock, rows)[1] if getattr(stock.config, "output_router_logits", False) else None
    (loss if balance is None else loss + stock.config.router_aux_loss_coef * balance.cpu()).backward()
    return loss, balance


@contextmanager
def tokens_embedded(model):
    """The number in each of this rank's forwards."""
    probe_on_ranks(model)
    counts, embedding = [], model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: counts.append(given[0].numel())):
        yield counts


def own_share(model, micro_batches):
    return micro_batches[plan_of(model).data_rank(dist.get_rank()) :: plan_of(model).data_ranks]


def assert_pairs_match(model, stock, micro_batches=PACKED, objective=None, collate=micro_batch):
    """Returns the number of tokens that this rank has embedded in each forward."""
    objective, own, metrics = objective or SimPO(), own_share(model, micro_batches), {}
    with tokens_embedded(model) as counts:
        loss = forward_backward(model, map(collate, own), metrics, objective=objective)
    expected, balance = stock_backward(stock, objective, micro_batches)
    assert_near(loss, expected, "loss")
    if balance is not None:
        assert_near(metrics["aux_loss"], balance, "balance loss")
    assert_same_gradients(model, stock)
    return counts


def check_layout(layout, micro_batches, memory):
    """With a balance loss, a window and sinks."""
    stock = tiny_model("gpt_oss", num_hidden_layers=4, output_router_logits=True).to(get_platform().device)
    model = parallel_copy(stock, memory, **LAYOUTS[layout])
    with (
        swapping_small_tensors(),
        warnings_heard() as heard,
        mock.patch.object(LanguageModel, "_inputs", autospec=True, side_effect=LanguageModel._inputs) as inputs,
    ):
        assert_pairs_match(model, stock, micro_batches)
    assert not [each for each in heard if "prompt" in each]
    assert any((call.args[1].twins >= 0).any() for call in inputs.mock_calls if call.args[1].twins is not None)


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_every_layout_shares_prompts_and_matches_one_process(layout):
    check_layout(layout, PACKED, MemoryConfig(recompute="full"))


@pytest.mark.one_case_in(12)
@pytest.mark.parametrize("memory", [{"recompute": "selective"}, {"recompute": "none", "swap": "blocks"}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_so_do_padded_rows_under_other_memory_settings(layout, memory):
    check_layout(layout, PADDED, MemoryConfig(**memory))


@pytest.mark.one_case_in(9)
@pytest.mark.cuda(cards=2)
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2, device="cuda")
def test_so_do_cards(layout):
    check_layout(layout, PACKED, MemoryConfig(recompute="selective", swap="attention"))


@pytest.mark.one_case_in(4)
@pytest.mark.cuda(cards=2)
@pytest.mark.parametrize("layout", ["dp", "tp+sp", "ulysses", "ring"])
@on_ranks(2, device="cuda")
def test_flash_attention_rounds_a_step_as_the_stock_model_does(layout):
    stock = tiny_model("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1).cuda()
    model, rounded = in_bf16(stock, **LAYOUTS[layout]), copy.deepcopy(stock).bfloat16()
    with planted("varlen forward", "none") as launches, tokens_embedded(model) as counts:
        launches.clear()
        forward_backward(model, map(micro_batch, own_share(model, PACKED)), objective=SimPO())
    assert counts[0] <= 54 - 8 - 5 and (launches or layout == "ring")
    for each in (stock, rounded):
        stock_backward(each, SimPO(), PACKED)
    for name, param in model.named_parameters():
        exact, gradient = stock.get_parameter(name).grad, local_of(param.grad)
        layout_of(param).take(exact, own_part := torch.empty_like(gradient))
        assert (gradient - own_part).norm() <= 3 * (rounded.get_parameter(name).grad - exact).norm(), name


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_the_host_waits_for_the_card_only_to_read_the_loss():
    model = in_bf16(tiny_model("gemma2").cuda())
    forward_backward(model, map(micro_batch, PACKED), objective=SimPO())
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            forward_backward(model, map(micro_batch, PACKED), objective=SimPO()).item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [each.filename for each in caught if "synchronizing" in str(each.message)] == [__file__]


@pytest.mark.parametrize("objective", [SimPO(), ORPO()], ids=["simpo", "orpo"])
@pytest.mark.parametrize("micro_batches", [PACKED, PADDED], ids=["packed", "padded"])
@on_ranks(1)
def test_the_model_gets_neither_padding_nor_a_prompt_twice(micro_batches, objective):
    stock = tiny_model("llama")
    counts = assert_pairs_match(parallel_copy(stock), stock, micro_batches, objective)
    assert (len(counts), sum(counts)) == (3, TOKENS - SHARED)


@on_ranks(1)
def test_nor_does_the_reference():
    model, reference = (parallel_copy(tiny_model("llama")) for _ in range(2))
    with tokens_embedded(reference) as counts:
        forward_backward(model, map(micro_batch, PADDED), objective=DPO(), reference=reference)
    assert sum(counts) == TOKENS - SHARED


@on_ranks(1)
def test_a_folded_row_may_be_longer_than_a_learned_table_of_positions():
    stock = tiny_model("gpt2", n_positions=24)
    assert max(assert_pairs_match(parallel_copy(stock), stock, PADDED)) > 24


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(1)
def test_families(family):
    stock = tiny_model(family)
    model = parallel_copy(stock)
    is_shared = sum(assert_pairs_match(model, stock)) == TOKENS - SHARED
    assert is_shared == (why_prompts_repeat(probe_on_ranks(model)) is None) == (family not in ("bloom", "mamba"))


@pytest.mark.parametrize("strategy", [{}, {"cp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("kind", ["longrope", "dynamic", "by layer"])
@pytest.mark.one_case_in(6)
@on_ranks(2)
def test_a_prompt_is_shared_only_between_documents_with_the_same_rotary_tables(kind, strategy):
    stock, pairs = BY_LENGTH[kind](), [pair(9, 7, 3), pair(9, 3, 8, 1), pair(20, 2, 5, 2)]
    model = parallel_copy(stock, **strategy)
    with warnings_heard() as heard:
        counts = assert_pairs_match(model, stock, [pairs] * 2)
    assert probe_on_ranks(model).longest_shared == 16
    assert strategy or counts == [28 - 8 + 29 + 47]
    assert sum("over 16 tokens" in each for each in heard) == (dist.get_rank() == 0)


def with_token_shift():
    """Packed documents stay apart, but a token hears the one before it in the row."""

    def shift(_module, args, kwargs):
        is_later = (kwargs["position_ids"] > 0)[..., None]
        return (args[0] + args[0].roll(1, 1) * is_later,), kwargs

    stock = tiny_model("llama")
    stock.model.layers[1].register_forward_pre_hook(shift, with_kwargs=True)
    return stock


def with_own_count():
    """Rotary tables depend only on distances, so packed documents do not show it."""

    def count(_module, args, kwargs):
        return args[:1], {"position_ids": torch.arange(args[0].size(1))[None]}

    stock = tiny_model("llama")
    stock.model.rotary_emb.register_forward_pre_hook(count, with_kwargs=True)
    return stock


REPEATING = {
    "token shift": (with_token_shift, "changing one answer changes the other", 3),
    "own count": (with_own_count, "the second answer's logits are off", 3),
    "state space": (lambda: tiny_model("mamba"), "from its start", 3),
    "alibi": (lambda: tiny_model("bloom"), "takes no position_ids", 4),
    "length": (BY_LENGTH["length"], "computes otherwise in a longer row", 2 * 10),
}


@pytest.mark.parametrize("kind", REPEATING)
@on_ranks(1)
def test_other_models_repeat_the_prompt_and_run_twice_only_to_join_a_cut_pair(kind):
    build, cause, forwards = REPEATING[kind]
    stock = build()
    with warnings_heard() as heard:
        counts = assert_pairs_match(parallel_copy(stock), stock)
    assert [cause in each for each in heard if "prompt twice" in each] == [True]
    assert len(counts) == forwards


@pytest.mark.parametrize("has_positions", [True, False])
@on_ranks(1)
def test_rows_padded_on_the_left_share_if_their_positions_leave_out_the_padding(has_positions):
    def collate(rows):
        batch = micro_batch(rows)
        shifts = (1 - batch["attention_mask"]).sum(1).tolist()
        batch = {key: torch.stack(list(map(torch.roll, each, shifts))) for key, each in batch.items()}
        return batch if has_positions else batch | {"position_ids": None}

    stock = tiny_model("llama")
    with warnings_heard() as heard:
        counts = assert_pairs_match(parallel_copy(stock), stock, PADDED, collate=collate)
    assert (sum(counts) == TOKENS - SHARED) == has_positions
    assert ["Pad on the right" in each for each in heard] == [True] * (not has_positions)


@on_ranks(1)
def test_one_compiled_graph_serves_all_pairs():
    stock = tiny_model("llama")
    with graphs_compiled_by() as graphs:
        assert_pairs_match(compiled(stock, recompute="selective"), stock, [*PACKED, [PAIRS[1]]])
    assert graphs.call_count == 1


def test_documents_share_what_is_equal_and_has_no_target_in_the_second():
    def folded(first, second, labelled):
        rows = [
            [{"input_ids": ids, "labels": [-100] * (len(ids) - labelled) + ids[len(ids) - labelled :]}]
            for ids in (first, second)
        ]
        inputs = micro_batch(rows)
        batch = fold(Batch.parse(inputs | {"twice": 2 * inputs["input_ids"]}, ["twice"]))
        assert batch.document_count == 2 and batch.fields["twice"].equal(2 * batch.input_ids)
        return batch.input_ids[0, len(first) :].tolist(), batch.positions[0, len(first) :].tolist()

    assert folded([1, 2, 3, 4], [1, 2, 3, 5], 1) == ([3, 5], [2, 3])
    assert folded([1, 2, 3, 4], [1, 7, 3, 5], 1) == ([7, 3, 5], [1, 2, 3])
    assert folded([1, 2, 3, 4], [1, 2, 3, 5], 3) == ([1, 2, 3, 5], [0, 1, 2, 3])
    assert folded([1, 2], [1, 2, 3, 4, 5], 1) == ([2, 3, 4, 5], [1, 2, 3, 4])
    assert folded([1, 2, 3], [1, 2, 3], 0) == ([3], [2])


def random_case(seed, device="cpu", dtype=torch.float32):
    """A folded batch, a mask, a kernel, the leaves, and the attention of the whole documents for the folded tokens."""
    draw, no_padding = random.Random(seed), torch.zeros(1, dtype=torch.int64, device=device)
    torch.manual_seed(seed)
    pairs = [pair(*(draw.choice([1, 2, 7, 20]) for _ in range(3))) for _ in range(draw.randint(1, 3))]
    whole = Batch.parse(micro_batch([[each for both in pairs for each in both]]))
    folded, size = fold(whole), draw.randint(1, 12)
    mask = [None, sliding_window_causal_mask_function(size), chunked_causal_mask_function(size, no_padding)][seed % 3]
    shapes = [(1, heads, folded.tokens, 8) for heads in (4, *[draw.choice([1, 2, 4])] * 2)]
    operands = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    sinks, softcap = torch.randn(4, device=device, requires_grad=True), draw.choice([None, None, None, 2.0])
    sources = torch.empty(whole.tokens + 1, dtype=torch.int64)
    sources[folded.twins[0]] = sources[folded.places[0]] = torch.arange(folded.tokens)
    repeated = (each.float()[:, :, sources[:-1]] for each in operands)
    expected = dense_attention(*repeated, sinks, Sequence(whole, 1), mask, softcap)[:, :, folded.places[0]]
    return folded, mask, size, tiles.Kernel(0.3, softcap), [*operands, sinks], expected


def results_by_document(seed, device="cpu", dtype=torch.float32):
    folded, mask, size, kernel, leaves, expected = random_case(seed, device, dtype)
    documents = make_mask(folded, mask, size) if mask else make_mask(folded)
    output = attend_within(documents, *(each.transpose(1, 2) for each in leaves[:3]), leaves[3], kernel).transpose(1, 2)
    d_output = torch.randn_like(output)
    sides = ([each, *torch.autograd.grad(each, leaves, d_output.to(each))] for each in (output, expected))
    return zip(*sides, strict=True)


def test_attention_with_any_prefixes_window_chunks_heads_cap_and_sinks():
    for seed in range(45):
        with mock.patch.multiple(tiles, _MAX_QUERIES=4, _MAX_KEYS=6):
            for actual, expected in results_by_document(seed):
                assert_near(actual, expected, f"case {seed}", floor=0.1)


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_the_same_in_one_launch_of_flash_attention():
    for seed in range(18):
        assert_rounded_alike(results_by_document(seed, "cuda", torch.bfloat16), seed)


@pytest.mark.parametrize("mode", ["ring", "ulysses"])
@on_ranks(2)
def test_the_same_on_context_ranks(mode):
    assert_context_ranks_match(mode)


@on_ranks(4)
@pytest.mark.one_case_in(2)
def test_the_same_in_two_dimensions():
    assert_context_ranks_match("usp")


def assert_context_ranks_match(mode):
    for seed in range(18):
        folded, mask, _, kernel, leaves, expected = random_case(seed)
        sequence = Sequence(folded, 2 * dist.get_world_size())
        attention = SplitAttention(sequence, context_groups(mode))
        own = [index for chunk in attention.chunks_of(dist.get_rank()) for index in chunk]
        padding = (0, 0, 0, len(sequence) - folded.tokens)
        *operands, expected, d_output = (
            functional.pad(each, padding) for each in (*leaves[:3], expected, torch.randn_like(expected))
        )
        with mock.patch.multiple(tiles, _MAX_QUERIES=4, _MAX_KEYS=6):
            output = attention(Attention(None, *(each[:, :, own] for each in operands), leaves[3], mask, kernel))
        assert_near(output, expected[:, :, own], f"output of case {seed}", floor=0.1)
        assert sequence.documents(mask).first_keys().equal(sequence.first_keys(mask))
        gradients = torch.autograd.grad(output, leaves, d_output[:, :, own])
        for ours, theirs in zip(gradients, torch.autograd.grad(expected, leaves, d_output), strict=True):
            assert_near(reduce_over(ours, all_ranks()), theirs, f"a gradient of case {seed}", floor=0.1)
