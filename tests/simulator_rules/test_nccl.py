"""Each of NCCL's rules, broken between the product and torch."""

import time
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from hyper_parallel.core.communication import collectives
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import set_timeout
from tests.simulator.plugin import assert_found
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.toys import Stack, inputs, mesh_of, shard


def tampering(owner, name, change, only_on=None):
    """`change` gets the arguments that are not named, and returns others."""
    stock = getattr(owner, name)
    if only_on not in (None, dist.get_rank()):
        return nullcontext()
    return mock.patch.object(owner, name, lambda *arguments, **named: stock(*change(*arguments), **named))


def take_a_step(*mesh):
    shard(Stack(), mesh=mesh_of(*mesh, device="cuda"))(inputs().cuda()).sum().backward()
    torch.cuda.synchronize()


GATHERS = {
    "Tensors must be CUDA": lambda whole, own: (whole, own.cpu()),
    "Tensors must be contiguous": lambda whole, own: (whole, own.repeat(2)[::2]),
    "data type torch.int16 is not supported": lambda whole, own: (whole.view(torch.int16), own.view(torch.int16)),
    "the same type as input": lambda whole, own: (whole, own.view(torch.int8)),
    "world_size times the other": lambda whole, own: (whole[8:], own),
    "its own part of the whole": lambda whole, own: (whole, whole[8 : 8 + len(own)]),
    r"NCCL on cuda:\d got cuda:3": lambda whole, own: (whole.cuda(3), own.cuda(3)),
}
REDUCTIONS = {
    "Cannot use ReduceOp.BAND": lambda tensor, _: (tensor.int(), ReduceOp.BAND),
    "AVG with boolean inputs": lambda tensor, _: (tensor.bool(), ReduceOp.AVG),
}


def step_with_bad_arguments(rule):
    if rule in GATHERS:
        plant, mesh = tampering(collectives, "_all_gather", GATHERS[rule]), (2,)
    else:
        plant, mesh = tampering(dist, "all_reduce", REDUCTIONS[rule]), (2, 1)
    take_a_step(*mesh)  # ranks first agree on their kernels
    with plant, pytest.raises(RuntimeError, match=rule):
        take_a_step(*mesh)


@pytest.mark.parametrize("rule", [*GATHERS, *REDUCTIONS])
def test_bad_arguments_are_refused(rule):
    run_on_ranks(2, step_with_bad_arguments, device="simulated", rule=rule)
    assert_found(rule)


def exchange_odd_rows():
    with pytest.raises(RuntimeError):
        collectives.all_to_all(torch.ones(3, device="cuda"), dist.group.WORLD)


def reduce_over_gloo():
    with pytest.raises(RuntimeError):
        collectives.all_reduce(torch.ones(3, device="cuda"), dist.new_group(backend="gloo"))


@pytest.mark.parametrize(("fault", "rule"), [(exchange_odd_rows, "Split sizes"), (reduce_over_gloo, "without NCCL")])
def test_bad_calls_are_refused(fault, rule):
    run_on_ranks(2, fault, device="simulated")
    assert_found(rule)


def reduce_on_one_rank_with(change):
    with tampering(dist, "all_reduce", lambda each, op: change(each, op) if each.is_cuda else (each, op), only_on=1):
        take_a_step(2, 1)


def reduce_another_size():
    reduce_on_one_rank_with(lambda tensor, op: (tensor[1:], op))


def reduce_by_another_operation():
    reduce_on_one_rank_with(lambda tensor, _: (tensor, ReduceOp.MAX))


def name_another_owner():
    weight = shard(Stack(), mesh=mesh_of(2, device="cuda")).first.weight
    layout_of(weight).assemble(weight.to_local(), owner=dist.get_rank()).cpu()


def use_groups_in_another_order():
    groups = [dist.new_group(), dist.new_group()]
    for order in (groups, groups[::-1] if dist.get_rank() else groups):
        for group in order:
            collectives.all_reduce(torch.ones(1, device="cuda"), group).wait()
    torch.cuda.synchronize()


def rely_on_gloo_letting_receives_go_first():
    with mock.patch.object(collectives, "_is_on_gloo", return_value=True):
        take_a_step(2)


def share_a_card():
    torch.cuda.set_device(0)
    collectives.all_reduce(torch.ones(1, device="cuda"), dist.new_group())


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (reduce_another_size, "mismatch: .* all-reduce by SUM.*; but .* all-reduce by SUM"),
        (reduce_by_another_operation, "mismatch: .* all-reduce by MAX"),
        (name_another_owner, "mismatch: .* reduce by SUM to 1"),
        (use_groups_in_another_order, "mismatch: .* as launch"),
        (rely_on_gloo_letting_receives_go_first, "mismatch: .* send or receive"),
        (share_a_card, "Duplicate GPU"),
    ],
)
def test_ranks_that_disagree_are_found(fault, finding):
    with pytest.raises(pytest.fail.Exception):
        run_on_ranks(2, fault, device="simulated")
    assert_found(finding)


@on_ranks(2, device="simulated")
def test_a_wait_holds_the_stream_and_not_the_host():
    ones, steps = torch.ones(2, device="cuda"), [torch.ones(1), None]
    collectives.all_reduce(ones, dist.group.WORLD).wait()  # the first use holds the host
    steps[1] = ones
    for tensor in steps if dist.get_rank() else reversed(steps):  # so rank 0 gets past its wait before rank 1 calls
        collectives.all_reduce(tensor, dist.group.WORLD).wait()
    assert ones.tolist() == [4, 4]


def assemble_ahead_of_a_slow_owner():
    """No one call takes long, but the last is queued long before the owner gets to it."""
    group, values = dist.new_group(), torch.ones(2, device="cuda")
    layout = replace(layout_of(values), split_over=(group,))
    layout.assemble(values, owner=0).cpu()
    set_timeout(group, 1)
    for _ in range(8):
        layout.assemble(values, owner=0)
        time.sleep(0 if dist.get_rank() else 0.3)
    torch.cuda.synchronize()


def test_a_timeout_runs_from_when_the_call_is_queued():
    with pytest.raises(pytest.fail.Exception):
        run_on_ranks(2, assemble_ahead_of_a_slow_owner, device="simulated")
    assert_found("reduce by SUM to 0 timed out")
