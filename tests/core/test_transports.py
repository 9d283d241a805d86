"""What the two transports promise."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.core.communication import collectives
from hyper_parallel.core.communication.collectives import Transfer
from hyper_parallel.core.fully_shard.transport import packing, shared_memory
from hyper_parallel.errors import ConfigError
from tests.support.logs import warnings_heard
from tests.support.parity import assert_near, assert_trains_alike
from tests.support.ranks import on_ranks
from tests.support.toys import Stack, inputs, loss_of, mesh_of, shard, sharded_and_stock
from tests.support.transports import LateTransport, recording_transport


@pytest.mark.parametrize("forgotten", ["all_gather", "reduce_scatter", "all_reduce"])
@on_ranks(4)
def test_the_late_transport_exposes_a_missing_wait(forgotten):
    def never_waited_for(self, *arguments):
        getattr(LateTransport, forgotten)(self, *arguments)
        return Transfer()

    careless = type("Careless", (LateTransport,), {forgotten: never_waited_for})
    model = shard(Stack(), mesh=mesh_of(2, 2), transport=careless)
    loss_of(model).backward()
    assert model.first.weight.grad.to_local().isnan().all()


@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize("width", [7, 12])
@on_ranks(2, 3)
def test_flat_shards_are_packed_with_and_without_the_accelerators_kernel(width, has_kernel):
    stock = Stack(width=width)
    stock.blocks[1].unused = torch.nn.Parameter(torch.ones(6, 4))
    with mock.patch.object(packing, "has_packing_kernel", return_value=has_kernel):
        model, _ = sharded_and_stock(stock, transport="process_group")
        assert_trains_alike(model, stock, lambda each, step, rank: each(inputs(step, rank, width)).square().mean())


@on_ranks(2)
def test_a_steady_step_uses_the_buffers_of_the_one_before():
    transport, events = recording_transport()
    model = shard(Stack(depth=6), transport=transport)

    def addresses_of_a_step():
        events.clear()
        loss_of(model).backward()
        gradients = {block.up.weight.grad.to_local().data_ptr() for block in model.blocks}
        model.zero_grad()
        return {record["address"] for _, record in events}, gradients

    steps = [addresses_of_a_step() for _ in range(8)]
    # Gloo's thread may still hold a buffer for a moment, and then one more is made.
    assert len(set().union(*(in_transit for in_transit, _ in steps))) <= 8
    assert len(set().union(*(gradients for _, gradients in steps))) <= 6 + 3


@pytest.mark.parametrize("transport", ["auto", "peer_memory"])
@on_ranks(2)
def test_peer_memory_sends_only_signals(transport):
    model = shard(Stack(), transport=transport)
    loss_of(model).backward()
    with (
        mock.patch.object(dist, "isend", side_effect=AssertionError),
        mock.patch.object(collectives, "all_reduce", wraps=collectives.all_reduce) as all_reduce,
    ):
        loss_of(model).backward()
    assert {call.args[0].numel() for call in all_reduce.call_args_list} == {2}


@pytest.mark.parametrize("slow_in", ["forward", "backward", "evaluation", "update"])
@on_ranks(2)
def test_peer_memory_is_fenced_against_a_faster_ranks_update(slow_in):
    model, stock = sharded_and_stock(transport="peer_memory")
    params = [*model.parameters(), *stock.parameters()]

    def dawdle(place):
        if place == slow_in and dist.get_rank() == 1:
            time.sleep(0.1)

    model.last.register_forward_pre_hook(lambda *_: dawdle("forward" if torch.is_grad_enabled() else "evaluation"))
    model.first.register_full_backward_pre_hook(lambda *_: dawdle("backward"))
    for step in range(4):
        with torch.set_grad_enabled(step % 2 == 0):
            ours, theirs = inputs().requires_grad_(), inputs().requires_grad_()
            output, expected = model(ours), stock(theirs)
        if output.requires_grad:
            (output.sum() + expected.sum()).backward()
        dawdle("update")
        for param in params:
            param.data.mul_(0.5)
        assert_near(output, expected)
        assert ours.grad is None or torch.allclose(ours.grad, theirs.grad)


def no_room():
    return mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))


def train_and_hear_warnings(transport):
    with warnings_heard() as heard:
        assert_trains_alike(*sharded_and_stock(transport=transport), loss_of)
    return heard


@on_ranks(2)
def test_auto_falls_back_with_one_message_when_shared_memory_is_small():
    with no_room():
        messages = train_and_hear_warnings("auto")
        with pytest.raises(ConfigError, match=r"--shm-size.*Use transport=process_group"):
            train_and_hear_warnings("peer_memory")
    assert ["No space left" in message and "--shm-size" in message for message in messages] == [True][dist.get_rank() :]


@on_ranks(2)
def test_auto_uses_the_process_group_between_hosts():
    with mock.patch.object(shared_memory, "_host", return_value=f"host {dist.get_rank()}"):
        assert train_and_hear_warnings("auto") == []
        with pytest.raises(ConfigError, match="not all on one host"):
            train_and_hear_warnings("peer_memory")


RANK_SCRIPT = """
import sys, time, torch, torch.distributed as dist
from hyper_parallel import fully_shard
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
fully_shard(torch.nn.Linear(4096, 4096), transport="peer_memory")(torch.ones(4096)).sum().backward()
print(flush=True)
time.sleep(100)
"""


@pytest.mark.one_case_in(2)
def test_nothing_is_left_in_shared_memory_after_sigkill(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    commands = [[sys.executable, "-c", RANK_SCRIPT, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        assert [rank.stdout.readline() for rank in ranks] == [b"\n", b"\n"]
        maps = [Path(f"/proc/{rank.pid}/maps").read_text().splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGKILL)
            rank.communicate()
    # Both map one file that had no name even while they ran, so the kernel frees it with them.
    first, second = ([line.split()[4:] for line in lines if "/dev/shm" in line] for lines in maps)
    ((inode, _, state),) = first
    assert (second, state) == (first, "(deleted)")
    assert int(inode) not in {entry.inode() for entry in os.scandir("/dev/shm")}
