"""The paths that only a card can run: real streams, NCCL, pinned memory and bf16 kernels."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from hyper_parallel import CPUOffloadPolicy, MixedPrecisionPolicy, forward_backward
from hyper_parallel.core.activation_memory import SwapManager, checkpoint_wrapper, swap_wrapper
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.optimizer.elementwise import AdamW
from hyper_parallel.distributed.context_parallel.apply import SplitAttention
from hyper_parallel.distributed.context_parallel.interface import Attention
from hyper_parallel.distributed.context_parallel.tiles import Kernel
from tests.distributed.test_attention import dense_attention, random_case
from tests.support.activations import assert_identical, swapping_small_tensors, take_gradients
from tests.support.models import stock_backward, tiny_model, uneven_rows
from tests.support.parity import assert_near, assert_same_gradients, assert_trains_alike
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, settings, train_with, write_records
from tests.support.steps import assert_matches, blueprint_of, own_micro_batches
from tests.support.toys import Block, Stack, inputs, mesh_of, shard

pytestmark = pytest.mark.cuda


class Slow(Stack):
    """Keeps the compute stream busy, so that the host runs ahead and a missing wait shows."""

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            torch.cuda._sleep(5_000_000)
            x = block(x)
        return self.last(x)


def loss_on_card(model, step, rank):
    return model(inputs(step, rank).cuda()).square().mean()


@pytest.mark.parametrize("offload", [None, CPUOffloadPolicy(), CPUOffloadPolicy(pin_memory=False)], ids=str)
@pytest.mark.parametrize("level", [1, 2, 3])
@on_ranks(1, 2, device="cuda")
def test_the_engine_on_streams(level, offload):
    stock = Slow(depth=6)
    mesh = mesh_of(dist.get_world_size(), device="cuda")
    model = shard(copy.deepcopy(stock), mesh=mesh, level=level, offload_policy=offload)
    assert_trains_alike(model, stock.cuda(), loss_on_card)
    shard_of_last = model.last.weight.to_local()
    assert (shard_of_last.is_cpu, shard_of_last.is_pinned()) == (bool(offload), bool(offload and offload.pin_memory))


@on_ranks(1, 2, device="cuda")
def test_mixed_precision_on_streams():
    stock = Slow(depth=6)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = shard(copy.deepcopy(stock), mesh=mesh_of(dist.get_world_size(), device="cuda"), mp_policy=policy)
    output, expected = model(inputs(rank=0)), stock.cuda().bfloat16()(inputs(rank=0).cuda().bfloat16())
    (output.sum() + expected.sum()).backward()
    assert_near(output, expected)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_moe"])
@on_ranks(1, 2, device="cuda")
def test_stock_models_on_a_card(family, saved_models):
    assert_matches(blueprint_of(saved_models / family, "train.precision=fp32").build(), tiny_model(family).cuda())


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_in_mixed_precision_learns_and_exports(optimizer, ranks, saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    overrides = ["train={global_batch: 13, steps: 10}", f"optimizer={{name: {optimizer}, lr: 1e-2}}"]
    run_on_ranks(ranks, train_with, device="cuda", overrides=settings(saved_models / "llama", tmp_path, *overrides))
    metrics = metrics_of(tmp_path)
    assert metrics[-1]["loss"] < 0.9 * metrics[0]["loss"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").dtype == torch.float32


@pytest.mark.parametrize(
    "strategy",
    ["{tp: 2}", "{tp: 2, sp: true}", "{cp: 2}", "{cp: 2, cp_mode: ring}", "{pp: 2}", "{pp: 2, pp_schedule: zbv}"],
)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@on_ranks(2, device="cuda")
def test_split_models_over_nccl(strategy, saved_models):
    model = blueprint_of(saved_models / "gemma2", "train.precision=fp32", f"parallel={strategy}").build()
    assert_matches(model, tiny_model("gemma2").cuda())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@on_ranks(2, device="cuda")
def test_experts_over_nccl(precision, saved_models):
    """In bf16 the grouped kernel runs, since this model's widths are multiples of 8."""
    model = blueprint_of(saved_models / "qwen2_moe", f"train.precision={precision}", "parallel.ep=2").build()
    stock = tiny_model("qwen2_moe").cuda()
    if precision == "fp32":
        assert_matches(model, stock)
        return
    forward_backward(model, own_micro_batches(model, uneven_rows()))
    stock_backward(stock, uneven_rows())
    names = [name for name, _ in stock.named_parameters() if ".experts." in name]
    params = [model.get_parameter(name) for name in names]
    actual = torch.cat([layout_of(param).assemble(param.grad.to_local()).flatten() for param in params])
    expected = torch.cat([stock.get_parameter(name).grad.flatten() for name in names])
    assert torch.cosine_similarity(actual.float(), expected, 0) > 0.95  # rounding may send a token to another expert


@on_ranks(1, device="cuda")
def test_attention_tiles_with_the_flash_kernel():
    for seed in range(25):
        sequence, mask, softcap, operands, sinks = random_case(seed, 1, "cuda")
        rounded = [each.detach().bfloat16().requires_grad_() for each in operands]
        output = SplitAttention(sequence, None, "ring")(Attention(None, *rounded, sinks, mask, Kernel(0.3, softcap)))
        expected = dense_attention(*(each.float() for each in rounded), sinks, sequence, mask, softcap)
        d_output = torch.randn_like(output)
        ours, theirs = (
            (each, *torch.autograd.grad(each, rounded, d_output.to(each.dtype))) for each in (output, expected)
        )
        for actual, exact in zip(ours, theirs, strict=True):
            assert (actual - exact).norm() <= 0.02 * max(exact.norm(), 1)  # a few roundings to bf16


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("group_swap", [False, True])
@pytest.mark.parametrize("kind", [Stack, Slow], ids=["slow copies", "slow compute"])
@on_ranks(1, device="cuda")
def test_swapping_on_streams_gives_the_same_bits_in_less_memory(kind, group_swap, recomputes):
    def run(model):
        torch.manual_seed(1)
        before = torch.cuda.memory_allocated()
        losses = [model(torch.randn(16384, 256, device="cuda")).square().mean() for _ in range(2)]
        held = torch.cuda.memory_allocated() - before
        for loss in losses:
            loss.backward()
        return take_gradients(model), held

    stock = kind(lambda width: torch.nn.Sequential(Block(width), torch.nn.Dropout(0.1)), depth=8, width=256).cuda()
    model = copy.deepcopy(stock)
    for block in model.blocks:
        swap_wrapper(checkpoint_wrapper(block) if recomputes else block, group_swap=group_swap)
    for current, following in pairwise(model.blocks):
        SwapManager().set_forward_prefetch_layer(current, following)
    expected, stock_held = run(stock)
    for _ in range(3):  # later steps reuse the pinned pages
        actual, held = run(model)
        assert_identical(actual, expected)
        assert held < stock_held / 3


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "memory", ["{recompute: selective, swap: attention}", "{recompute: full, swap: blocks, offload: all}"]
)
@on_ranks(1, 2, device="cuda")
def test_memory_settings_on_a_card(memory, compiled, saved_models):
    overrides = ["train.precision=fp32", f"train.compile={str(compiled).lower()}", f"memory={memory}"]
    with swapping_small_tensors():
        assert_matches(blueprint_of(saved_models / "llama", *overrides).build(), tiny_model("llama").cuda())


@on_ranks(1, device="cuda")
def test_offloaded_optimizer_state_on_streams():
    def trained(offload):
        torch.manual_seed(1)
        params = {str(index): torch.nn.Parameter(torch.randn(2**22, device="cuda")) for index in range(20)}
        optimizer = AdamW(params, offload=offload)
        for _ in range(3):
            for param in params.values():
                param.grad = torch.randn_like(param)
            optimizer.step(0.1)
        assert all(state["exp_avg"].is_pinned() == offload for state in optimizer.state.values())
        return {name: (param.cpu(), optimizer.state[name]["exp_avg"].cpu()) for name, param in params.items()}

    assert_identical(trained(offload=True), trained(offload=False))
