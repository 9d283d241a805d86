"""Small plain PyTorch models for the engine's tests."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel import fully_shard, init_device_mesh

WIDTH = 7  # no number of ranks in the tests divides it


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3, width=WIDTH):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.last = nn.Linear(width, 5)

    def forward(self, x, **keywords):
        x = self.first(x)
        for block in self.blocks:
            x = block(x, **keywords)
        return self.last(x)


def shard(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def sharded_and_stock(stock=None, **options):
    stock = stock or Stack()
    return shard(copy.deepcopy(stock), **options), stock


def inputs(step=0, rank=None, width=WIDTH):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(2, 3, width, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, step=0, rank=None):
    return model(inputs(step, rank)).square().mean()


_meshes = {}


def mesh_of(*shape, device="cpu"):
    """Cached, since each new mesh opens sockets that are never closed."""
    if (shape, device) not in _meshes:
        _meshes[shape, device] = init_device_mesh(device, shape, mesh_dim_names=tuple("abc"[: len(shape)]))
    return _meshes[shape, device]
