"""Clipping, layouts and optimizers on shards, against torch's on whole tensors."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel import Replicate, Shard, clip_grad_norm_, distribute_tensor, fully_shard
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.optimizer import base, muon
from hyper_parallel.core.optimizer.elementwise import SGD, AdamW
from hyper_parallel.core.optimizer.muon import Muon, orthogonalise
from tests.core.test_ordinary_models import OddShapes
from tests.support.activations import Allocations, assert_identical, late_copies, started
from tests.support.models import tiny_model, uneven_rows
from tests.support.parity import assert_near, assert_same_gradients, assert_same_weights
from tests.support.ranks import on_ranks
from tests.support.steps import assert_step_matches, parallel_copy
from tests.support.toys import Block, Stack, loss_of, mesh_of, shard, sharded_and_stock


def backward_on_both(model, stock, step=0):
    loss_of(model, step).backward()
    sum(loss_of(stock, step, rank) / dist.get_world_size() for rank in range(dist.get_world_size())).backward()


@pytest.mark.parametrize("placements", [(Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Shard(-1))], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (8, 2, 3)])
@on_ranks(4)
def test_a_layout_describes_what_each_rank_holds(shape, placements):
    stock = torch.randn(shape)
    stock.view(-1)[0] = -0.0
    tensor = distribute_tensor(stock, mesh_of(2, 2), placements)
    layout, local = layout_of(tensor), torch.empty_like(tensor.to_local())
    layout.take(stock, local)
    assert torch.equal(local, tensor.to_local())
    assert torch.equal(layout.assemble(local).view(torch.int32), stock.view(torch.int32))
    assert (len(layout.copied_over), len(layout.summed_over)) == (placements.count(Replicate()), 2)


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("max_norm", [0.05, 1e3, math.inf])
@on_ranks(4)
def test_clipping_counts_each_value_once_across_meshes(max_norm, norm_type):
    stock = Stack()
    stock.blocks[0].scale = nn.Parameter(torch.tensor(1.0))
    stock.blocks[0].register_forward_hook(lambda block, _, output: output * block.scale)
    model = copy.deepcopy(stock)
    fully_shard(model.blocks[0], mesh=mesh_of(2, 2))
    fully_shard(model.blocks[1], mesh=mesh_of(4, 1))
    fully_shard(model, replicate_params=[model.last.weight])
    backward_on_both(model, stock)
    norm = clip_grad_norm_(model.parameters(), max_norm, norm_type)
    assert_near(norm, nn.utils.clip_grad_norm_(stock.parameters(), max_norm, norm_type))
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("norm_type", [2, math.inf])
@on_ranks(2)
def test_every_rank_sees_one_ranks_nan(norm_type):
    model, stock = sharded_and_stock()
    backward_on_both(model, stock)
    for rank in range(2):
        model.last.bias.grad.to_local().fill_(math.nan if rank == dist.get_rank() else 1)
        assert clip_grad_norm_(model.parameters(), math.inf, norm_type).isnan()


def test_the_norm_of_a_large_gradient_is_accurate():
    param = nn.Parameter(torch.empty(10_000_001))
    param.grad = torch.randn(10_000_001, generator=torch.Generator().manual_seed(0)) * 1e-3
    param.grad[:1000] = 1
    assert clip_grad_norm_(param, math.inf).item() == pytest.approx(param.grad.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize(("ours", "theirs"), [(SGD, torch.optim.SGD), (AdamW, torch.optim.AdamW)])
@on_ranks(3)
def test_elementwise_optimizers_equal_torchs(ours, theirs):
    model, stock = sharded_and_stock(Stack(OddShapes))
    optimizer, reference = ours(dict(model.named_parameters()), 0.1), theirs(stock.parameters(), 0.01, weight_decay=0.1)
    for step in range(3):
        backward_on_both(model, stock, step)
        optimizer.step(0.01)
        reference.step()
        model.zero_grad()
        stock.zero_grad()
    assert_same_weights(model, stock)


class Experts(Block):
    def __init__(self, width):
        super().__init__(width)
        self.experts = nn.Parameter(torch.randn(2, width, width) / width)

    def forward(self, x):
        return super().forward(x) + (x @ self.experts[0]).sin() + x @ self.experts[1]


def matrices(model):
    return {name: param for name, param in model.named_parameters() if param.ndim > 1}


@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1)])
@on_ranks(4)
def test_muon_on_shards_equals_muon_on_whole_matrices(shape):
    model, stock = sharded_and_stock(Stack(Experts, depth=5), mesh=mesh_of(*shape))
    optimizers = [Muon(matrices(each), weight_decay=0.1) for each in (model, stock)]
    for step in range(3):
        backward_on_both(model, stock, step)
        for each, optimizer in zip((model, stock), optimizers, strict=True):
            optimizer.step(0.02)
            each.zero_grad()
    assert_same_weights(model, stock)


@pytest.mark.parametrize("strategy", [{"ep": 2}, {"ep": 2, "tp": 2}], ids=str)
@on_ranks(4)
def test_muon_builds_only_the_experts_of_which_a_rank_holds_a_part(strategy):
    stock = tiny_model("qwen2_moe")
    model = parallel_copy(stock, **strategy)
    assert_step_matches(model, stock, uneven_rows())
    Muon(matrices(stock)).step(0.02)
    with mock.patch.object(muon, "orthogonalise", wraps=orthogonalise) as spy:
        Muon(matrices(model)).step(0.02)
    assert_same_weights(model, stock)
    assert {len(call.args[0]) for call in spy.call_args_list if call.args[0].ndim == 3} == {strategy.get("tp", 1)}


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_is_torchs_up_to_its_bf16(shape):
    torch.manual_seed(0)
    ours, theirs = nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.zeros(shape))
    optimizer = Muon({"weight": ours}, weight_decay=0.5)
    reference = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        optimizer.step(0.1)
        reference.step()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_each_matrix_of_a_stack_is_orthogonalised_alone():
    stack = (
        torch.randn(3, 8, 20, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-3, 1, 50])[:, None, None]
    )
    singular_values = torch.linalg.svdvals(orthogonalise(stack))
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25


@pytest.mark.parametrize("kind", [AdamW, Muon])
@on_ranks(3)
def test_offloaded_state_gives_the_same_bits(kind):
    def trained(offload):
        model = shard(copy.deepcopy(stock))
        optimizer = kind(matrices(model), 0.1, offload=offload)
        for step in range(3):
            loss_of(model, step).backward()
            optimizer.step(0.02)
            model.zero_grad()
        return {name: {"weight": p.to_local(), **optimizer.state[name]} for name, p in matrices(model).items()}

    stock = Stack(Experts, depth=4)
    with late_copies() as log, mock.patch.object(base, "_OFFLOADED_BATCH_BYTES", 100):
        assert_identical(trained(offload=True), trained(offload=False))
    assert len(started(log)) > 3 * 2 * 3  # steps, directions and batches


def test_offloaded_state_visits_the_device_three_batches_at_a_time(monkeypatch):
    params = {str(index): nn.Parameter(torch.ones(1000)) for index in range(20)}
    monkeypatch.setattr(base, "_OFFLOADED_BATCH_BYTES", 4000)
    optimizer = AdamW(params, offload=True)
    for name, param in params.items():
        param.grad = torch.ones(1000)
        optimizer.state_of(name)["exp_avg"].fill_(11)  # as a resume does
    with Allocations() as held:
        optimizer.step(0.1)
    assert (held.peak_bytes // 8000, held.device_bytes) == (3, 0)
    assert all(state["exp_avg"].allclose(torch.tensor(10.0)) for state in optimizer.state.values())
