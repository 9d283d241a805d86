"""The arrangement of ranks: its arithmetic, and its process groups."""

import math
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel.config import Strategy
from hyper_parallel.core.collectives import groups_of
from hyper_parallel.core.torch_private import set_timeout
from hyper_parallel.errors import ConfigError
from hyper_parallel.platform import Platform

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
"""Outermost first, so that the ranks which talk most are neighbours."""

_meshes: WeakKeyDictionary[object, dict[tuple[str, tuple[int, ...]], DeviceMesh]] = WeakKeyDictionary()


def resolve_degrees(strategy: Strategy, world_size: int) -> Strategy:
    """`strategy` with a number for `dp_shard`, checked against the number of ranks."""
    fixed = {axis: getattr(strategy, axis) for axis in AXES if getattr(strategy, axis) != "auto"}
    product = math.prod(fixed.values())
    if strategy.dp_shard == "auto" and world_size % product == 0:
        return strategy.model_copy(update={"dp_shard": world_size // product})
    if product != world_size:
        factors = " x ".join(f"{axis}={degree}" for axis, degree in fixed.items())
        needed = f"a multiple of {product}" if strategy.dp_shard == "auto" else product
        raise ConfigError(
            f"parallel has {factors}, which needs {needed} ranks, but there are {world_size}. "
            "Change these degrees, or the number of ranks (--nproc)."
        )
    return strategy


def mesh_shape(strategy: Strategy) -> tuple[int, ...]:
    return tuple(getattr(strategy, axis) for axis in AXES)


def build_mesh(strategy: Strategy, platform: Platform) -> DeviceMesh:
    """Models with the same degrees share one mesh, since process groups are slow to make and never freed."""
    known = _meshes.setdefault(dist.group.WORLD, {})
    key = (platform.device_type, mesh_shape(strategy))
    if key not in known:
        known[key] = init_device_mesh(*key, mesh_dim_names=AXES)
    for group in groups_of(known[key]):
        set_timeout(group, strategy.timeout_s)
    return known[key]
