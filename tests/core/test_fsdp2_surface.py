"""Every public function, method and argument of torch's FSDP2 has its twin, which does its job."""

import dataclasses
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import _fully_shard as fsdp2

import hyper_parallel
from hyper_parallel import HSDPModule, fully_shard, share_comm_ctx
from hyper_parallel.errors import ConfigError, RunError
from tests.support.parity import assert_same_gradients, assert_trains_alike
from tests.support.ranks import on_ranks
from tests.support.toys import Stack, inputs, loss_of, mesh_of, sharded_and_stock


def assert_takes_the_arguments_of(ours, theirs):
    own = inspect.signature(ours).parameters
    for place, (name, argument) in enumerate(inspect.signature(theirs).parameters.items()):
        assert name in own, f"{ours.__name__} lacks {name}"
        assert argument.kind is argument.KEYWORD_ONLY or list(own).index(name) == place
        assert own[name].default == argument.default or dataclasses.is_dataclass(argument.default)


@pytest.mark.parametrize("name", fsdp2.__all__)
def test_each_name_is_there_with_its_arguments(name):
    ours, theirs = getattr(hyper_parallel, name), getattr(fsdp2, name)
    if inspect.isfunction(theirs) or dataclasses.is_dataclass(theirs):
        assert_takes_the_arguments_of(ours, theirs)
    else:
        assert issubclass(ours, theirs)


def test_each_method_is_our_own_with_its_arguments():
    methods = {name: each for name, each in vars(fsdp.FSDPModule).items() if callable(each) and name[0] != "_"}
    assert "unshard" in methods
    for name, method in methods.items():
        assert_takes_the_arguments_of(vars(HSDPModule)[name], method)


def summed_loss(stock):
    return sum(loss_of(stock, 0, rank) for rank in range(dist.get_world_size()))


class Recorded:
    def __init__(self):
        self.allocated, self.calls = set(), 0

    def allocate(self, size, *, dtype, device):
        self.allocated.add((tensor := torch.empty(size, dtype=dtype, device=device)).data_ptr())
        return tensor

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        assert {each.untyped_storage().data_ptr() for each in (output_tensor, input_tensor)} <= self.allocated
        self.calls += 1
        if op is None:
            return dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor.clone(), group, async_op)
        dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
        return None


@on_ranks(2)
def test_custom_collectives_carry_their_modules_transfers():
    (model, stock), gather, scatter = sharded_and_stock(), Recorded(), Recorded()
    loss_of(model)
    model.blocks[0].set_custom_all_gather(gather)
    model.blocks[1].set_custom_reduce_scatter(scatter)
    assert_trains_alike(model, stock, loss_of, steps=2)
    assert (gather.calls, scatter.calls) == (4, 2)
    with pytest.raises(ConfigError, match="transport=peer_memory would not call a custom collective"):
        fully_shard(nn.Linear(2, 2), transport="peer_memory").set_custom_all_gather(gather)


@on_ranks(2, 4)
def test_a_hook_averages_over_replicas():
    mesh = mesh_of(2, dist.get_world_size() // 2)

    def average(gradients):
        dist.all_reduce(gradients.div_(2), group=mesh.get_group("a"))

    model, stock = sharded_and_stock(mesh=mesh["b"])
    for module in (model, *model.blocks):
        module.set_all_reduce_hook(average)
    assert_trains_alike(model, stock, loss_of)


@on_ranks(2)
def test_a_hook_that_wipes_the_marks_loses_no_gradient():
    stock = Stack()
    stock.unused = torch.nn.Parameter(torch.ones(3))
    model, stock = sharded_and_stock(stock)
    model.set_all_reduce_hook(lambda flat: flat.masked_fill_(flat >= 0.99, 0))
    assert_trains_alike(model, stock, lambda *arguments: loss_of(*arguments) / 100)


@pytest.mark.cuda(cards=2)
@on_ranks(2, device="cuda")
def test_a_hook_and_an_optimizer_may_have_streams_of_their_own():
    (model, stock), stream, seen = sharded_and_stock(mesh=mesh_of(2, device="cuda")), torch.cuda.Stream(), []

    def double(gradients):
        seen.append(torch.cuda.current_stream())
        gradients.mul_(2)

    for module in (model, *model.blocks):
        module.set_all_reduce_hook(double, stream=stream)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, stock)]
    for _ in range(2):
        loss_of(model).backward()
        summed_loss(stock).backward()
        assert_same_gradients(model, stock)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            optimizers[0].step()
            optimizers[0].zero_grad(set_to_none=False)
        model.set_post_optim_event(stream.record_event())
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert seen == [stream] * 8


@on_ranks(2)
def test_gradients_are_sums_or_averages():
    model, stock = sharded_and_stock()
    model.set_reduce_op_type("sum")
    loss_of(model).backward()
    model.set_reduce_op_type("avg")
    loss_of(model).backward()
    (1.5 * summed_loss(stock)).backward()
    assert_same_gradients(model, stock)
    with pytest.raises(ConfigError, match='Use "sum" or "avg"'):
        model.set_reduce_op_type("max")


@on_ranks(1, 2)
def test_unused_parameters_get_zeros_on_request():
    stock = Stack()
    stock.spare = nn.Parameter(torch.ones(3))
    model, _ = sharded_and_stock(stock)
    model.set_reduce_scatter_unused_params(True)
    loss_of(model).backward()
    (summed_loss(stock) / dist.get_world_size() + 0 * stock.spare.sum()).backward()
    assert_same_gradients(model, stock)


@on_ranks(2)
def test_an_embedding_is_not_gathered_for_backward():
    stock = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 2))
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 2))
    model.load_state_dict(stock.state_dict())
    for module in (*model, model):
        fully_shard(module, transport="process_group")
    model[0].set_unshard_in_backward(False)
    model[0].set_custom_all_gather(gather := Recorded())
    assert_trains_alike(model, stock, lambda each, step, rank: each(torch.tensor([step, rank])).square().sum())
    assert gather.calls == 3


@on_ranks(2)
def test_after_a_reset_nothing_of_the_failed_step_remains():
    def fail(_gradient):
        raise KeyError

    model, stock = sharded_and_stock(transport="process_group")
    model.set_requires_gradient_sync(False)
    loss_of(model, 5).backward()
    model.set_requires_gradient_sync(True)
    (rows := inputs().requires_grad_()).register_hook(fail)
    with pytest.raises(KeyError):
        model(rows).sum().backward()
    model.reset_iter_state()
    model.zero_grad()
    assert_trains_alike(model, stock, loss_of)
    with pytest.raises(RunError, match="is for the root"):
        model.blocks[0].reset_iter_state()


@on_ranks(2)
def test_hints_change_no_result():
    model, stock = sharded_and_stock()
    share_comm_ctx(list(model.blocks))
    model.set_reduce_scatter_max_input_buffers(2)
    model.set_separate_reduce_scatter_group()
    model.set_allocate_memory_from_process_group_for_comm(True)
    model.set_symm_mem_for_comm()
    assert_trains_alike(model, stock, loss_of, steps=1)
    with pytest.raises(ConfigError, match="max_input_buffers=0 is no count"):
        model.set_reduce_scatter_max_input_buffers(0)
