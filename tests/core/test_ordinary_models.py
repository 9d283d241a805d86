"""Models that nobody wrote with sharding in mind train as they do in one process."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyper_parallel import DTensor, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from hyper_parallel.errors import ConfigError, RunError
from tests.support.parity import assert_near, assert_same_gradients, assert_trains_alike, whole
from tests.support.ranks import on_ranks
from tests.support.toys import WIDTH, Block, Stack, inputs, loss_of, mesh_of, shard, sharded_and_stock
from tests.support.transports import TRANSPORTS

every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
every_level = pytest.mark.parametrize("level", [1, 2, 3])


class OddShapes(Block):
    def __init__(self, width):
        super().__init__(width)
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.one_row = nn.Parameter(torch.randn(1, width))
        self.cube = nn.Parameter(torch.randn(5, 2, width))
        self.nothing = nn.Parameter(torch.zeros(0, width))

    def forward(self, x):
        return super().forward(x) * self.scalar + self.one_row + self.cube.mean((0, 1)) + self.nothing.sum(0)


class Branches(Block):
    def __init__(self, width):
        super().__init__(width)
        self.rare, self.never = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, use_rare):
        return super().forward(self.rare(x) if use_rare else x)


class MixedTypes(Block):
    def __init__(self, width):
        super().__init__(width)
        self.wide = nn.Linear(width, width, dtype=torch.float64)
        self.frozen = nn.Parameter(torch.randn(width, dtype=torch.bfloat16), requires_grad=False)
        self.order = nn.Parameter(torch.randperm(width), requires_grad=False)
        self.up.weight.requires_grad_(False)

    def forward(self, x):
        return super().forward(self.wide(x.double()).float()[..., self.order] + self.frozen)


class InPlace(nn.Module):
    """Changes its input in place, and returns a view that the next one will change."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return self.linear(x.relu_()).view(x.shape)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Twice(Stack):
    def forward(self, x):
        first, second, third = self.blocks
        return self.last(first(third(second(first(self.first(x))))))


class Table(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, width))

    def forward(self, x):
        return self.table[: x.shape[1]]


class SumOfBlocks(Stack):
    def forward(self, x):
        return self.last(self.first(x) * sum([block(x) for block in self.blocks]))


@dataclass
class Carried:
    hidden: torch.Tensor
    bias: torch.Tensor


class PassesBiasOn(Block):
    def forward(self, carried):
        bias = self.norm(carried.hidden) if carried.bias is None else carried.bias
        return Carried(super().forward(carried.hidden + bias), bias)


class Carrier(Stack):
    def forward(self, x):
        carried = Carried(self.first(x), None)
        for block in self.blocks:
            carried = block(carried)
        return self.last(carried.hidden)


MODELS = {
    "plain": Stack,
    "odd shapes": lambda: Stack(OddShapes),
    "mixed types": lambda: Stack(MixedTypes),
    "in place": lambda: Stack(InPlace),
    "recurrent": lambda: Stack(Recurrent),
    "module used twice": Twice,
    "returns a view of its weight": lambda: SumOfBlocks(Table),
    "parallel branches": SumOfBlocks,
    "passes an input on": lambda: Carrier(PassesBiasOn),
}


@every_transport
@every_level
@pytest.mark.parametrize("kind", MODELS)
@on_ranks(1, 3)
@pytest.mark.one_case_in(5)
def test_trains_like_one_process(kind, level, transport):
    assert_trains_alike(*sharded_and_stock(MODELS[kind](), level=level, transport=transport), loss_of)


@every_transport
@every_level
@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1), (1, 4)])
@on_ranks(4)
@pytest.mark.one_case_in(5)
def test_every_mesh(shape, level, transport):
    model, stock = sharded_and_stock(Stack(OddShapes), mesh=mesh_of(*shape), level=level, transport=transport)
    assert_trains_alike(model, stock, loss_of)
    assert len(model.blocks[0].cube.to_local()) <= -(-5 // shape[-1])


@pytest.mark.one_case_in(2)
@every_transport
@every_level
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4)
def test_a_parameter_used_on_one_rank_or_on_none(shape, level, transport):
    model, stock = sharded_and_stock(Stack(Branches), mesh=mesh_of(*shape), level=level, transport=transport)
    never = stock.blocks[0].never.weight.clone()

    def loss(model, step, rank):
        return model(inputs(step, rank), use_rare=rank == 0 and step != 1).square().mean()

    assert_trains_alike(model, stock, loss, optimizer=lambda params: torch.optim.AdamW(params, weight_decay=0.5))
    assert torch.equal(whole(model.blocks[0].never.weight), never)


def tied_stack():
    stock = Stack()
    stock.blocks[2].up.weight = stock.blocks[0].up.weight
    stock.first.bias = stock.blocks[1].down.bias
    stock.blocks[1].norm.bias = stock.blocks[1].down.bias
    return stock


@every_transport
@every_level
@on_ranks(2)
def test_parameters_tied_within_and_across_units(level, transport):
    model, stock = sharded_and_stock(tied_stack(), level=level, transport=transport)
    assert_trains_alike(model, stock, loss_of)
    assert model.blocks[2].up.weight is model.blocks[0].up.weight
    assert model.first.bias is model.blocks[1].down.bias


@on_ranks(2)
def test_tied_units_with_no_common_root_are_refused():
    model = tied_stack()
    for block in model.blocks:
        fully_shard(block)
    with pytest.raises(ConfigError, match="contains both"):
        model.blocks[2](inputs())


class Checkpointed(Stack):
    span, reentrant = 1, False

    def forward(self, x):
        x = self.first(x)
        for start in range(0, len(self.blocks), self.span):
            x = checkpoint(nn.Sequential(*self.blocks[start : start + self.span]), x, use_reentrant=self.reentrant)
        return self.last(x)


class CheckpointedInside(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def checkpointed(how):
    if how in ("none", "inside"):
        return Stack(CheckpointedInside if how == "inside" else Block)
    model = Checkpointed(depth=4)
    model.span, model.reentrant = how
    return model


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@every_transport
@every_level
@pytest.mark.parametrize("how", ["none", "inside", (1, False), (2, False), (1, True), (2, True)], ids=str)
@on_ranks(2)
@pytest.mark.one_case_in(5)
def test_several_forwards_before_one_backward(how, level, transport):
    model, stock = sharded_and_stock(checkpointed(how), level=level, transport=transport)
    seen = []
    model.blocks[1].up.register_forward_hook(lambda module, *_: seen.append(module.weight))

    def preference_loss(model, step, rank):
        chosen, rejected = model(inputs(step, rank)), model(inputs(step + 50, rank))
        with torch.no_grad():
            reference = model(inputs(step + 70, rank))
        return (chosen - rejected + reference).sigmoid().mean()

    assert_trains_alike(model, stock, preference_loss)
    assert all(isinstance(param, DTensor) for param in model.parameters())
    if level == 3 and transport != "peer_memory":
        assert {weight.untyped_storage().nbytes() for weight in seen} == {0}


@every_transport
@on_ranks(2)
def test_backwards_in_the_order_of_their_forwards_and_a_forward_with_none(transport):
    model, stock = sharded_and_stock(transport=transport)
    first, _dropped, second = (loss_of(model, step) for step in (0, 9, 1))
    first.backward(retain_graph=True)
    second.backward()
    first.backward()
    for rank in range(2):
        ((2 * loss_of(stock, 0, rank) + loss_of(stock, 1, rank)) / 2).backward()
    assert_same_gradients(model, stock)


@every_transport
@every_level
@on_ranks(2)
def test_any_change_to_the_shards_reaches_the_next_forward(level, transport):
    model, stock = sharded_and_stock(level=level, transport=transport)
    params = list(model.parameters())
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad, torch.enable_grad):
        with mode():
            assert_near(model(inputs()), stock(inputs()))
        for param in (*params, *stock.parameters()):
            param.data.mul_(0.9)  # leaves no trace in any version counter


@every_transport
@on_ranks(2)
def test_freezing_and_unfreezing_between_steps(transport):
    stock = Stack()
    stock.blocks[1].requires_grad_(False)
    model = shard(copy.deepcopy(stock), transport=transport)
    assert_trains_alike(model, stock, loss_of, steps=1)
    for each in (model, stock):
        each.blocks[1].requires_grad_(True)
        each.blocks[0].up.requires_grad_(False)
    assert_trains_alike(model, stock, loss_of, steps=2)


@every_transport
@on_ranks(2)
def test_a_list_of_modules_is_one_unit(transport):
    stock = Stack(depth=4)
    model = copy.deepcopy(stock)
    pair = list(model.blocks[:2])
    assert fully_shard(pair, transport=transport) is pair
    fully_shard([model.first, model.last], transport=transport)
    fully_shard(model, transport=transport)
    assert_trains_alike(model, stock, loss_of)
    pair[0].unshard()
    assert not isinstance(pair[1].up.weight, DTensor)
    pair[0].reshard()


@on_ranks(2)
def test_buffers_keep_their_value_and_type():
    model = Stack()
    model.blocks[0].register_buffer("table", torch.tensor([1 + 2**-20]), persistent=False)
    model.register_buffer("count", torch.tensor(dist.get_rank()))
    shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    loss_of(model).backward()
    assert model.blocks[0].table.item() == 1 + 2**-20
    assert (model.count.item(), model.count.dtype) == (dist.get_rank(), torch.int64)


class Generator(Stack):
    def generate(self, x, steps):
        for _ in range(steps):
            x = self.first(x)
            for block in self.blocks:
                x = block(x).tanh()
        return x


@every_transport
@every_level
@on_ranks(3)
def test_generate_may_run_longer_on_some_ranks(level, transport):
    model, stock = sharded_and_stock(Generator(), level=level, transport=transport)
    steps = (2, 0, 5)[dist.get_rank()]
    for _ in range(2):
        with torch.no_grad():
            assert_near(model.generate(inputs(), steps), stock.generate(inputs(), steps))
        assert_trains_alike(model, stock, loss_of, steps=1)


@every_transport
@on_ranks(2)
def test_training_goes_on_after_an_error_in_forward_or_backward(transport):
    model, stock = sharded_and_stock(transport=transport)

    def fail(*_):
        raise MemoryError

    for register in (model.blocks[1].up.register_forward_hook, model.blocks[0].up.register_full_backward_hook):
        with register(fail), pytest.raises(MemoryError):
            loss_of(model).backward()
    model.zero_grad()
    with torch.no_grad():  # until the next pass, the modules that failed still hold their whole weights
        loss_of(model)
    assert_trains_alike(model, stock, loss_of)


@on_ranks(2)
def test_ranks_that_run_units_in_different_orders_get_an_error():
    model = shard(Stack(), transport="peer_memory")
    model.blocks = model.blocks[:: 1 if dist.get_rank() else -1]
    with pytest.raises(RunError, match="same order"):
        loss_of(model).backward()


@on_ranks(2)
def test_the_class_keeps_its_names():
    model = fully_shard(nn.Sequential(nn.Linear(WIDTH, 3), nn.Tanh(), nn.Linear(3, 2)))
    assert str(type(model)) == str(nn.Sequential)
    assert type(model[1:]) is nn.Sequential
    with pytest.raises(ConfigError, match="state_dict"):
        copy.deepcopy(model)


@every_transport
@pytest.mark.parametrize("through_model", [True, False])
@on_ranks(2)
def test_a_weight_used_outside_its_forward_gets_its_gradient(through_model, transport):
    model, stock = sharded_and_stock(transport=transport)

    def loss(each, step, rank):
        hidden = each(inputs(step, rank)).sum() * inputs(step, rank) if through_model else inputs(step, rank)
        if each is model:
            model.blocks[2].unshard()
        return (hidden @ each.blocks[2].up.weight.T).square().mean() / 100

    assert_trains_alike(model, stock, loss, steps=2)
    assert_trains_alike(model, stock, loss_of, steps=1)


@on_ranks(2)
def test_a_critic_that_is_frozen_for_each_forward_gets_no_gradient():
    model, params = shard(Stack()), []
    for _ in range(3):
        params += model.requires_grad_(False).parameters()
        loss = model(inputs().requires_grad_()).sum()
        model.requires_grad_(True)
        loss.backward()
        assert all(param.grad is None for param in params)


class Encoder(Stack):
    def encode(self, x):
        return self.blocks[0](self.first(x))


@every_transport
@on_ranks(2)
def test_a_registered_method_trains_like_forward(transport):
    model, stock = sharded_and_stock(Encoder(), transport=transport)
    register_fsdp_forward_method(model, "encode")
    model.set_reshard_after_forward(True)
    assert_trains_alike(model, stock, lambda model, step, rank: model.encode(inputs(step, rank)).square().mean())


@on_ranks(2)
def test_compiled_blocks():
    def compiled(model):
        model.blocks = nn.ModuleList(torch.compile(block, backend="aot_eager") for block in model.blocks)
        return model

    stock = Stack()
    assert_trains_alike(shard(compiled(copy.deepcopy(stock))), compiled(stock), loss_of)
