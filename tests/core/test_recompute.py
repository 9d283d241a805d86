"""Recomputing plain modules, whole and by policy."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from torch import nn

from hyper_parallel import fully_shard
from hyper_parallel.core.activation_memory import CheckpointPolicy, SwapManager, checkpoint_wrapper, swap_wrapper
from hyper_parallel.core.torch_private import OperatorMode
from hyper_parallel.errors import ConfigError, RunError
from tests.support.activations import Allocations, assert_identical, late_copies, take_gradients, without_collector
from tests.support.parity import assert_trains_alike
from tests.support.ranks import on_ranks
from tests.support.toys import WIDTH, Block, Stack, inputs, loss_of, shard

SAVE, SWAP, RECOMPUTE = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_SWAP, CheckpointPolicy.MUST_RECOMPUTE


def for_operators(decision, *names):
    return lambda _, operator, *args, **kwargs: decision if operator.name() in names else RECOMPUTE


POLICIES = {
    "whole": None,
    "products": for_operators(SAVE, "aten::addmm", "aten::mm"),
    "swapped products": for_operators(SWAP, "aten::addmm", "aten::mm"),
    "noise": for_operators(SAVE, "aten::rand_like"),
    "all": lambda *args, **kwargs: SAVE,
}
each_policy = pytest.mark.parametrize("policy", POLICIES)


def recomputing(model, policy="whole"):
    for block in model.blocks:
        checkpoint_wrapper(block, POLICIES[policy])
    return model


class Noisy(Block):
    def __init__(self, width):
        super().__init__(width)
        self.side = nn.Linear(width, width, bias=False)

    def forward(self, x):
        x = x * torch.rand_like(x)
        changed = self.side(x).add_(1).sin()  # through a view that has a version of its own
        return nn.functional.dropout(super().forward(x) + changed, 0.3)


@each_policy
@pytest.mark.parametrize("autocast", [False, True])
def test_the_random_state_and_autocast_are_the_forwards(autocast, policy):
    def run(model):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, 0, rank=0) + loss_of(model, 1, rank=0)
        loss.backward()
        return take_gradients(model) | {"random state": torch.get_rng_state()}

    stock = Stack(Noisy)
    with late_copies():
        assert_identical(run(recomputing(copy.deepcopy(stock), policy)), run(stock))


def test_the_default_device_is_the_forwards():
    block, x, seen = checkpoint_wrapper(Block()), inputs(rank=0), []
    block.up.register_forward_pre_hook(lambda *_: seen.append(torch.empty(0).device.type))
    with torch.device("meta"):
        output = block(x)
    output.sum().backward()
    assert seen == ["meta", "meta"]


class Operators(OperatorMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def run(self, operator, args, kwargs):
        self.counts[operator.name()] += 1
        return operator(*args, **kwargs)


@pytest.mark.parametrize(
    ("policy", "kept_widths", "products"), [("whole", 0, 1), ("products", 2, 0), ("swapped products", 0, 0)]
)
def test_only_what_backward_needs_is_kept_or_run_again(policy, kept_widths, products):
    block, x = checkpoint_wrapper(Block(), POLICIES[policy]), inputs(rank=0).requires_grad_()
    with Allocations() as held:
        output = block(x)
    assert held.device_bytes - output.nbytes == kept_widths * x.nbytes
    with Operators() as seen:
        output.sum().backward()
    assert (seen.counts["aten::addmm"], seen.counts["aten::tanh"]) == (products, 1)


class EndsInProduct(nn.Linear):
    def forward(self, x):
        product = super().forward(x)
        return product, (product + 1).sin()


def test_the_caller_may_change_a_kept_result_that_is_returned():
    def run(module):
        product, sine = module(inputs(rank=0))
        (product.mul_(3) + sine).sum().backward()
        return take_gradients(module)

    stock = EndsInProduct(WIDTH, WIDTH, bias=False)
    assert_identical(run(checkpoint_wrapper(copy.deepcopy(stock), POLICIES["products"])), run(stock))


class Memory:
    def __init__(self):
        self.layers = [{}]


class OnlyOne:
    def __copy__(self):
        return self


class Remembers(Block):
    def forward(self, x, *, memory):
        earlier = memory.layers[0].get("seen", x[:, :0])
        memory.layers[0]["seen"] = torch.cat([earlier, x], 1)
        return super().forward(x) + memory.layers[0]["seen"].sin().mean() * memory.shared.scale


def test_an_argument_that_the_forward_writes_to_is_written_once():
    def run(model):
        memory = Memory()
        memory.shared = OnlyOne()
        memory.shared.scale = torch.ones(())
        model(inputs(rank=0), memory=memory).sum().backward()
        return take_gradients(model) | {"seen": memory.layers[0]["seen"]}

    stock = Stack(Remembers)
    assert_identical(run(recomputing(copy.deepcopy(stock))), run(stock))


def test_a_swap_around_it_takes_keyword_inputs_and_kept_results():
    block, x = swap_wrapper(checkpoint_wrapper(Block(), POLICIES["products"])), inputs(rank=0)
    block(x=x)
    assert SwapManager.of(block).swapped_bytes == 3 * x.nbytes


@each_policy
@pytest.mark.parametrize("inner", [checkpoint_wrapper, swap_wrapper])
def test_wrappers_nest(inner, policy):
    def run(model):
        torch.manual_seed(1)
        loss_of(model, rank=0).backward()
        return take_gradients(model)

    stock = Stack(lambda width: nn.Sequential(Noisy(width), Noisy(width)))
    model = copy.deepcopy(stock)
    for block in model.blocks:
        inner(block[0])
    assert_identical(run(recomputing(model, policy)), run(stock))


@each_policy
@on_ranks(2)
def test_a_unit_inside_gathers_again(policy):
    stock = Stack()
    model = recomputing(copy.deepcopy(stock), policy)
    for block in model.blocks:
        fully_shard([block.up], transport="process_group")
        fully_shard([block.down], transport="process_group")
    assert_trains_alike(shard(model, transport="process_group"), stock, loss_of)


@each_policy
@pytest.mark.parametrize("has_backward", [False, True])
def test_inputs_are_let_go_with_the_graph(has_backward, policy):
    block = checkpoint_wrapper(Block(), POLICIES[policy])
    with without_collector():
        x = inputs(rank=0)
        storage, loss = weakref.ref(x.untyped_storage()), block(x).sum()
        del x
        assert storage() is not None
        if has_backward:
            loss.backward()
        else:
            del loss
        assert storage() is None


def test_a_forward_that_does_not_repeat_itself_is_refused():
    model = checkpoint_wrapper(nn.Sequential(nn.Linear(WIDTH, 3), nn.Dropout(0.5)))
    loss = model(inputs(rank=0)).sum()
    model.eval()
    with pytest.raises(RunError, match="Sequential did not do the same when it was recomputed"):
        loss.backward()


def test_a_policy_must_return_a_decision():
    with pytest.raises(ConfigError, match="policy_fn of checkpoint_wrapper returned None"):
        checkpoint_wrapper(Block(), lambda *args, **kwargs: None)(inputs(rank=0))
