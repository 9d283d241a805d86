"""What a script for HyperParallel imports, on hand-written modules."""

import copy
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.nn import functional

from hyper_parallel import (
    ColwiseParallel,
    ContextParallel,
    PipelineStage,
    Replicate,
    RowwiseParallel,
    Schedule1F1B,
    ScheduleInterleaved1F1B,
    SequenceParallel,
    Shard,
    SkipDTensorDispatch,
    clip_grad_norm_,
    fully_shard,
    parallelize_module,
)
from hyper_parallel.errors import ConfigError, DataError
from tests.support.parity import assert_near, assert_same_gradients, assert_same_weights, assert_trains_alike
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.toys import Block, Stack, loss_of, mesh_of, sharded_and_stock

EXAMPLE = Path(__file__).parents[2] / "examples/hand_written.py"


def run_example(**arguments):
    runpy.run_path(str(EXAMPLE))["train"](steps=2, **arguments)


@pytest.mark.parametrize(("ranks", "tp", "pp"), [(8, 2, 2), (4, 2, 2), (4, 1, 2), (4, 2, 1)])
@pytest.mark.one_case_in(2)
def test_the_example_has_the_gradients_of_one_process(ranks, tp, pp):
    run_on_ranks(ranks, run_example, tp=tp, pp=pp)


@on_ranks(2)
def test_a_glob_spans_dots_only_if_it_matches_nothing_between_them():
    def split_by(glob):
        model = nn.ModuleDict({"near": Block(), "stack": Stack(depth=2)})
        parallelize_module(model, mesh_of(2), {glob: ColwiseParallel()})
        return [name for name, each in model.named_modules() if isinstance(getattr(each, "weight", None), DTensor)]

    assert split_by("*.up") == ["near.up"]
    assert split_by("stack.*.up") == split_by("*.blocks.*.up") == ["stack.blocks.0.up", "stack.blocks.1.up"]
    with pytest.warns(UserWarning, match="could not be resolved"):
        assert split_by("*.absent") == []


class Attention(nn.Module):
    def __init__(self, heads_first):
        super().__init__()
        self.heads_first = heads_first

    def forward(self, query, key=None, value=None):
        arrange = (lambda each: each) if self.heads_first else (lambda each: each.transpose(1, 2))
        operands = map(arrange, (query, key, value))
        return arrange(functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)), None


@pytest.mark.parametrize(("heads_first", "kv_heads"), [(False, 12), (True, 3), (False, 2)])
@on_ranks(2, 4)
@pytest.mark.one_case_in(2)
def test_context_parallel_attention_is_that_of_the_whole_row(heads_first, kv_heads):
    tokens, heads = (2, 1) if heads_first else (1, 2)
    ranks, rank, generator = dist.get_world_size(), dist.get_rank(), torch.Generator().manual_seed(0)
    *whole, gradient = (
        torch.randn(2, 8, n, 4, generator=generator).movedim(1, tokens) for n in (12, kv_heads, kv_heads, 12)
    )
    own = [each.chunk(ranks, tokens)[rank].clone().requires_grad_() for each in whole]
    style = ContextParallel(tokens, heads, qkv_indices=(0,), qkv_kwarg_names=("key", "value"))
    output, _ = parallelize_module(Attention(heads_first), mesh_of(ranks), style)(own[0], value=own[2], key=own[1])
    expected, _ = Attention(heads_first)(*(each.requires_grad_() for each in whole))
    output.backward(gradient.chunk(ranks, tokens)[rank])
    expected.backward(gradient)
    for actual, wanted in [(output, expected), *((a.grad, b.grad) for a, b in zip(own, whole, strict=True))]:
        assert_near(actual, wanted.chunk(ranks, tokens)[rank])


@on_ranks(2)
def test_context_parallel_refuses_what_it_cannot_split():
    with pytest.raises(ConfigError, match="ulysses_degree=1 on 2 ranks needs a ring"):
        ContextParallel(ulysses_degree=1).apply(Attention(False), mesh_of(2))
    attention, three_heads = ContextParallel().apply(Attention(False), mesh_of(2)), torch.ones(1, 2, 3, 4)
    with pytest.raises(ConfigError, match="2 ranks do not divide the query's 3 heads"):
        attention(three_heads, three_heads, three_heads)
    with pytest.raises(ConfigError, match="Set qkv_indices or qkv_kwarg_names"):
        attention(three_heads, key=three_heads, value=three_heads)


@on_ranks(2)
def test_context_parallel_refuses_an_output_in_another_layout():
    class TokensFirst(nn.Module):
        def forward(self, *operands):
            return functional.scaled_dot_product_attention(*operands).transpose(1, 2)

    with pytest.raises(ConfigError, match=r"laid out like its query.*\(1, 12, 2, 8\)"):
        ContextParallel(seq_dim=2, head_dim=1).apply(TokensFirst(), mesh_of(2))(*torch.ones(3, 1, 4, 6, 8))


class Loss(nn.Module):
    def forward(self, rows):
        return rows.square().sum()


@pytest.mark.parametrize("spelling", ["HyperParallel's", "torch's"])
@on_ranks(2)
def test_interleaved_stages_take_either_spelling(spelling):
    torch.manual_seed(0)
    stock, rows, rank = nn.Sequential(*(Block() for _ in range(4))), torch.randn(8, 7), dist.get_rank()
    parts = {index: copy.deepcopy(stock[index]) for index in (rank, rank + 2)}
    given, expected = [rows] * (rank == 0), Loss()(stock(rows))
    if spelling == "torch's":
        stages = [PipelineStage(part, index, num_stages=4, device=torch.device("cpu")) for index, part in parts.items()]
        schedule, losses = ScheduleInterleaved1F1B(stages, n_microbatches=4, loss_fn=lambda y, _: Loss()(y)), []
        schedule.step(*given, target=rows, losses=losses)
        (expected / 4).backward()
        with pytest.raises(ConfigError, match=r"Call step\(\)"):
            schedule.run(*given)
    else:
        modules = {index: nn.Sequential(part, *[Loss()] * (index == 3)) for index, part in parts.items()}
        stages = [PipelineStage(module, index, stage_num=4) for index, module in modules.items()]
        schedule = ScheduleInterleaved1F1B(stages, micro_batch_num=4)
        losses = schedule.run(*given)
        with torch.no_grad():
            assert schedule.run(*given) == losses
        expected.backward()
        with pytest.raises(ConfigError, match="got 2 stages for this rank"):
            Schedule1F1B(stages, 4)
    assert float(sum(losses)) == pytest.approx(expected.item() * rank)
    for index, part in parts.items():
        assert_same_gradients(part, stock[index])


@on_ranks(2)
def test_a_pipeline_clips_by_the_norm_of_all_stages_and_refuses_other_shapes():
    torch.manual_seed(0)
    stock, rows, rank = nn.Sequential(Block(), nn.Sequential(Block(), Loss())), torch.randn(4, 6, 7), dist.get_rank()
    schedule = Schedule1F1B(PipelineStage(own := copy.deepcopy(stock[rank]), rank, 2), 2)
    schedule.run(*[rows] * (rank == 0))
    stock(rows).backward()
    assert_near(clip_grad_norm_(own.parameters(), 0.1), nn.utils.clip_grad_norm_(stock.parameters(), 0.1))
    assert_same_gradients(own, stock[rank])
    for other, said in [(rows[:, :3], "keep the shapes"), (rows[:2], "keep the shapes"), (rows[:3], "3 rows do not")]:
        if rank == 0:
            with torch.no_grad(), pytest.raises(DataError, match=said):
                schedule.run(other)


@pytest.mark.parametrize("clips", [True, False])
@on_ranks(2)
def test_gradients_that_styles_place_otherwise_are_clipped_and_applied_as_in_one_process(clips):
    torch.manual_seed(0)
    stock, ids = nn.Sequential(nn.Embedding(14, 8), nn.LayerNorm(8), nn.Linear(8, 6)), torch.randint(14, (2, 4))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    model = parallelize_module(copy.deepcopy(stock), mesh_of(2), plan)
    for each in (model, stock):
        each(ids).square().sum().backward()
    assert any(param.grad.placements != param.placements for param in model.parameters())
    if clips:
        assert_near(clip_grad_norm_(model.parameters(), 0.1), nn.utils.clip_grad_norm_(stock.parameters(), 0.1))
    with SkipDTensorDispatch():
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.optim.SGD(stock.parameters(), lr=0.1).step()
    assert_same_weights(model, stock)


class OnShards(torch.optim.AdamW):
    def step(self, closure=None):
        with SkipDTensorDispatch():
            super().step(closure)


@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@on_ranks(2)
def test_an_optimizer_steps_on_local_shards(how):
    model, stock = sharded_and_stock()
    assert_trains_alike(model, stock, loss_of, optimizer=lambda params: OnShards(params, lr=0.01, eps=1e-3, **how))


@pytest.mark.parametrize("name", ["AdamW", "SGD", "OnShards"])
@on_ranks(2)
def test_state_that_was_made_on_local_shards_goes_through_torchs_checkpoint(name, tmp_path):
    def optimizer_of(model):
        own = {"momentum": 0.9} if name == "SGD" else {"eps": 1e-3}
        return getattr(torch.optim, name, OnShards)(model.parameters(), lr=0.01, weight_decay=0.1, **own)

    def step(model, optimizer, number):
        loss_of(model, number).backward()
        with nullcontext() if name == "OnShards" else SkipDTensorDispatch():
            optimizer.step()
        optimizer.zero_grad()

    (model, _), (resumed, _) = sharded_and_stock(), sharded_and_stock()
    optimizer, fresh = optimizer_of(model), optimizer_of(resumed)
    step(model, optimizer, 0)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(resumed, fresh), checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, fresh, state)
    resumed.load_state_dict(model.state_dict())
    step(model, optimizer, 1)
    step(resumed, fresh, 1)
    assert_same_weights(resumed, model)


@on_ranks(2)
def test_operations_see_local_shards_and_pass_gradients_back():
    layer = fully_shard(nn.Linear(3, 5))
    weight, shard = layer.weight, layer.weight.to_local().detach().clone()
    with SkipDTensorDispatch():
        assert weight.shape == shard.shape
        total = weight.sum()
        total.backward()
        with torch.no_grad():
            weight += 1
    assert type(total) is torch.Tensor
    assert total == shard.sum()
    assert weight is layer.weight
    assert weight.to_local().equal(shard + 1)
    assert weight.grad.full_tensor().equal(torch.ones(5, 3))
