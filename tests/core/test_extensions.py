"""Tensor subclasses that choose what is gathered."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.support.parity import assert_near
from tests.support.ranks import on_ranks
from tests.support.toys import Stack, loss_of, shard
from tests.support.transports import recording_transport, records


class SentAsHalf(torch.Tensor):
    """An fp32 tensor that travels as fp16."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(*tree_map_only(cls, lambda tensor: tensor.inner, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, cls, result)

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert (tuple(outer_size), type(module)) == ((14, 7), nn.Linear)
        return (self.inner.half(),), "note"

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        assert metadata == "note"
        (half,) = gathered
        if out is not None:
            out.copy_(half[: len(out)])
            return None
        widened = half.to(param_dtype)
        return widened, (widened,)


class OlderSignature(SentAsHalf):
    def fsdp_pre_all_gather(self, mesh):
        return (self.inner.half(),), "note"


@pytest.mark.parametrize("subclass", [SentAsHalf, OlderSignature])
@pytest.mark.parametrize("peer_memory", [False, True])
@pytest.mark.parametrize("level", [2, 3])
@on_ranks(1, 3)
def test_the_subclass_decides_what_is_sent(level, peer_memory, subclass):
    stock = Stack()
    model = copy.deepcopy(stock)
    for block in model.blocks:
        block.up.weight = nn.Parameter(subclass(block.up.weight.detach()))
    transport, events = recording_transport()
    shard(model, level=level, transport="peer_memory" if peer_memory else transport)
    ranks = torch.distributed.get_world_size()
    for step in range(2):
        rounded = copy.deepcopy(stock)
        for block in rounded.blocks:
            block.up.weight.data = block.up.weight.half().float()
        loss_of(model, step).backward()
        sum(loss_of(rounded, step, rank) / ranks for rank in range(ranks)).backward()
        for param, master, expected in zip(model.parameters(), stock.parameters(), rounded.parameters(), strict=True):
            assert_near(param.grad, expected.grad)
            param.data.mul_(0.5)
            master.data.mul_(0.5)
        model.zero_grad()
    assert isinstance(model.blocks[0].up.weight.to_local(), subclass)
    assert peer_memory or torch.float16 in {record["dtype"] for record in records(events, "gather")}
