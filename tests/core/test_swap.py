"""Swapping on plain modules. Every copy here finishes only when it is waited for."""

import copy
import gc
import inspect
import weakref
from itertools import pairwise

import pytest
import torch
from torch import nn

from hyper_parallel import fully_shard
from hyper_parallel.core.activation_memory import CheckpointPolicy, SwapManager, checkpoint_wrapper, stash, swap_wrapper
from hyper_parallel.errors import ConfigError
from tests.support.activations import (
    Allocations,
    assert_identical,
    late_copies,
    live_stashes,
    started,
    take_gradients,
    without_collector,
)
from tests.support.memory import live_tensor_bytes
from tests.support.parity import assert_trains_alike
from tests.support.ranks import on_ranks
from tests.support.toys import WIDTH, Block, Stack, inputs, loss_of, shard

grouped_or_not = pytest.mark.parametrize("group_swap", [False, True])


def swapping(model, chained=True, **options):
    for block in model.blocks:
        swap_wrapper(block, **options)
    for current, following in pairwise(model.blocks if chained else ()):
        SwapManager().set_forward_prefetch_layer(current, following)
    return model


def gradients_of(model):
    loss_of(model, rank=0).backward()
    return take_gradients(model)


class Views(Block):
    """Saves a square tensor, its transpose, an offset slice, an expanded view, and its bytes as another type."""

    def forward(self, x):
        square = self.up.weight[:WIDTH] * x.mean().tanh()
        mixed = square.sin() @ square.t().cos() + square[2:, 3:].sin().sum() + square[1].expand(WIDTH, -1).cos()
        pairs = torch.view_as_complex(square.flatten()[:48].view(-1, 2))
        return super().forward(x) + x @ mixed + pairs.sin().real.mean() + pairs.conj().cos().imag.mean()


@grouped_or_not
@pytest.mark.parametrize("chained", [False, True])
@on_ranks(2)
def test_views_of_one_storage_come_back_as_they_were(chained, group_swap):
    stock = Stack(Views, depth=5)
    model, plain = swapping(copy.deepcopy(stock), chained, group_swap=group_swap), shard(stock)
    with late_copies() as log:
        assert_identical(gradients_of(shard(model)), gradients_of(plain))
    assert started(log)


class Sines(nn.Module):
    def forward(self, x):
        wide = x.repeat(1, 4)
        return wide.sin().sum() + wide.t().sin().sum() + wide[1:].sin().sum() + x.sin().sum()


@pytest.mark.parametrize(("group_swap", "sizes"), [(False, [4 * 60, 60]), (True, [5 * 60])])
def test_an_unchained_module_sends_each_storage_once(group_swap, sizes):
    module, x = swap_wrapper(Sines(), group_swap=group_swap), torch.ones(3, 5, requires_grad=True)
    with late_copies() as log, Allocations() as held:
        loss = module(x)
        assert [each.nbytes for each in started(log)] == sizes
        assert held.device_bytes == loss.nbytes
        loss.backward()
    assert SwapManager.of(module).swapped_bytes == sum(sizes)
    assert torch.allclose(x.grad[1:], 13 * x[1:].cos())


def test_a_storage_of_many_pages_comes_back_whole(monkeypatch):
    monkeypatch.setattr(stash, "_PAGE_BYTES", 64)
    stock = Stack()
    with late_copies():
        assert_identical(gradients_of(swapping(copy.deepcopy(stock))), gradients_of(stock))


def test_the_policy_sees_every_saved_activation_and_no_weight():
    seen = []

    def only_wide(tensor):
        seen.append(tensor.size(-1))
        return CheckpointPolicy.MUST_SWAP if tensor.size(-1) == 2 * WIDTH else CheckpointPolicy.MUST_SAVE

    block = swap_wrapper(Block(), only_wide)
    with torch.autocast("cpu", torch.bfloat16):  # which saves casts of the weights
        block(inputs(rank=0).requires_grad_())
    assert seen == [WIDTH, 1, 1, WIDTH, 2 * WIDTH, 2 * WIDTH]
    assert SwapManager.of(block).swapped_bytes == 6 * 2 * WIDTH * torch.bfloat16.itemsize


class DetachedWeight(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x @ self.weight.detach().t()


@pytest.mark.parametrize("transport", ["process_group", "peer_memory"])
@on_ranks(2)
def test_weights_that_a_unit_inside_gathers_are_not_swapped(transport):
    stock = Stack(lambda width: nn.Sequential(DetachedWeight(width, width)))
    model = swapping(copy.deepcopy(stock), group_swap=True)
    for block in model.blocks:
        fully_shard(block[0], transport=transport)
    assert_trains_alike(shard(model, transport=transport), stock, loss_of, steps=1)
    assert SwapManager.of(model.blocks[0]).swapped_bytes == 2 * inputs().nbytes


def test_copies_get_two_layers_of_time_and_the_last_layer_stays():
    model = swapping(Stack(depth=5), group_swap=True)
    with late_copies() as log:
        for index, block in enumerate(model.blocks):
            block.register_forward_pre_hook(lambda *_, index=index: log.append(("F", index)))
            block.up.weight.register_hook(lambda _, index=index: log.append(("B", index)))
        loss_of(model, rank=0).backward()
    names = dict(zip(started(log), ["out0", "out1", "out2", "out3", "in3", "in2", "in1", "in0"], strict=True))
    assert [f"{event} {names.get(what, what)}" for event, what in log] == [
        *("F 0", "start out0", "F 1", "start out1", "F 2", "start out2", "wait out0"),
        *("F 3", "start out3", "wait out1", "F 4", "wait out3", "wait out2"),
        *("start in3", "start in2", "B 4", "start in1", "wait in3", "B 3", "start in0", "wait in2", "B 2"),
        *("wait in1", "B 1", "wait in0", "B 0"),
    ]


@grouped_or_not
def test_micro_batches_in_flight_stay_apart(group_swap):
    def pipeline(model, after_backward=lambda: None):
        losses = [loss_of(model, step, rank=0) for step in range(3)]
        for index in (0, 2, 1, 3):
            losses[index].backward()
            after_backward()
            if index == 0:
                losses.append(loss_of(model, 3, rank=0))
        return take_gradients(model)

    def nothing_else_was_fetched():
        assert all(each.on_device is None for each in live_stashes())

    stock = Stack(depth=4)
    with late_copies():
        ours = pipeline(swapping(copy.deepcopy(stock), group_swap=group_swap), nothing_else_was_fetched)
    assert_identical(ours, pipeline(stock))


def test_recomputed_and_swapped_blocks_hold_the_same_at_any_depth():
    def held_at(depth):
        model = Stack(depth=depth).requires_grad_(False)  # gradients would grow with the depth
        for block in model.blocks:
            checkpoint_wrapper(block)
        swapping(model, group_swap=True)
        with Allocations() as held:
            loss = model(inputs(rank=0).requires_grad_()).sum()
            after_forward = held.device_bytes
            loss.backward()
        return after_forward, held.peak_bytes

    assert held_at(5) == held_at(12)


class DeadBranch(Block):
    def forward(self, x):
        self.up(x).sin()
        return super().forward(x), self.up(x).cos()


class TakesFirst(Stack):
    def forward(self, x):
        x, unused = self.first(x), []
        for block in self.blocks:
            x, other = block(x)
            unused.append(other)
        return self.last(x), unused


@grouped_or_not
@on_ranks(2)
def test_nothing_piles_up_that_backward_never_asks_for(group_swap):
    model = shard(swapping(TakesFirst(DeadBranch, depth=4), group_swap=group_swap))
    held = []
    with late_copies(), without_collector():
        for step in range(20):
            output, unused = model(inputs(step))
            if step != 7:
                output.sum().backward()
            del output, unused
            model.zero_grad()
            if step in (1, 7, 19):
                assert not live_stashes()
                held.append(live_tensor_bytes())
    assert len(set(held)) == 1


def test_nothing_is_held_after_a_forward_that_fails():
    stock = Stack(depth=4)
    model = swapping(copy.deepcopy(stock))
    with late_copies(), without_collector():
        with model.blocks[2].down.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            loss_of(model, rank=0)
        assert not live_stashes()
        assert_identical(gradients_of(model), gradients_of(stock))


def test_host_buffers_are_reused_and_go_with_the_model():
    before = live_tensor_bytes()
    model = swapping(Stack(depth=4))
    gradients_of(model)
    after_one_step = live_tensor_bytes()
    gradients_of(model)
    assert live_tensor_bytes() == after_one_step
    manager = weakref.ref(SwapManager.of(model.blocks[0]))
    del model
    gc.collect()
    assert manager() is None
    assert live_tensor_bytes() == before


@pytest.mark.parametrize("wrap", [swap_wrapper, checkpoint_wrapper])
def test_a_retained_graph_runs_again_and_has_second_derivatives(wrap):
    def penalised(model):
        x = inputs(rank=0).requires_grad_()
        loss = model(x).square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        return take_gradients(model)

    stock = Block()
    assert_identical(penalised(wrap(copy.deepcopy(stock))), penalised(stock))


class Overwrites(nn.Module):
    def forward(self, x):
        return x.exp().mul_(2).sin()


@pytest.mark.parametrize(
    "wrap",
    [
        swap_wrapper,
        lambda module: swap_wrapper(module, group_swap=True),
        lambda module: swap_wrapper(module, lambda _: CheckpointPolicy.MUST_SAVE),
        checkpoint_wrapper,
    ],
)
def test_a_saved_tensor_that_is_changed_in_place_is_refused_as_in_torch(wrap):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        wrap(Overwrites())(torch.ones(3, requires_grad=True)).sum().backward()


def test_wrapping_keeps_names_and_signatures_and_copies_run_their_own_weights():
    stock = Stack()
    model = copy.deepcopy(stock)
    checkpoint_wrapper(model.blocks[0])
    gradients_of(swapping(model))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert [(name, type(each)) for name, each in model.named_modules()] == [
        (name, type(each)) for name, each in stock.named_modules()
    ]
    assert inspect.signature(model.blocks[0].forward) == inspect.signature(stock.blocks[0].forward)
    twin = copy.deepcopy(model)
    assert_identical(gradients_of(twin), gradients_of(stock))
    assert SwapManager.of(twin.blocks[0]).swapped_bytes == 2 * SwapManager.of(model.blocks[0]).swapped_bytes


def test_wrong_use_is_refused():
    first, second = swapping(Stack(depth=2)).blocks
    with pytest.raises(ConfigError, match="follow itself"):
        SwapManager().set_forward_prefetch_layer(second, first)
    with pytest.raises(ConfigError, match="This Block does not swap"):
        SwapManager().set_forward_prefetch_layer(second, Block())
    with pytest.raises(ConfigError, match="this is a function"):
        swap_wrapper(loss_of)
    with pytest.raises(ConfigError, match=r"Return CheckpointPolicy\.MUST_SWAP or CheckpointPolicy\.MUST_SAVE"):
        swap_wrapper(Block(), lambda _: CheckpointPolicy.MUST_RECOMPUTE)(inputs(rank=0))
