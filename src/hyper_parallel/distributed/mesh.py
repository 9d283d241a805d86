"""The arrangement of ranks: its arithmetic, and its process groups."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Meshes:
    """Three views of the same ranks."""

    named: DeviceMesh
    """With all of `AXES`."""
    sharding: DeviceMesh
    """The ranks that hold the same tensors and see different tokens: replicas, if any, by `dp_shard` and `cp`."""
    parameters: DeviceMesh
    """`tp` by `sharding`, in the order in which a parameter is cut."""


_known: WeakKeyDictionary[object, dict[tuple[str, tuple[int, ...]], Meshes]] = WeakKeyDictionary()


def resolve_degrees(strategy: Strategy, world_size: int) -> Strategy:
    """`strategy` with a number for `dp_shard`, checked against the number of ranks."""
    product = strategy.fewest_ranks
    if strategy.dp_shard == "auto" and world_size % product == 0:
        return strategy.model_copy(update={"dp_shard": world_size // product})
    if product != world_size:
        factors = " x ".join(f"{axis}={getattr(strategy, axis)}" for axis in AXES)
        needed = f"a multiple of {product}" if strategy.dp_shard == "auto" else product
        raise ConfigError(
            f"parallel has {factors}, which needs {needed} ranks, but there are {world_size}. "
            "Change these degrees, or the number of ranks."
        )
    return strategy


def build_meshes(strategy: Strategy, platform: Platform) -> Meshes:
    """Models with the same degrees share them, since process groups are slow to make and never freed."""
    known = _known.setdefault(dist.group.WORLD, {})
    key = (platform.device_type, tuple(getattr(strategy, axis) for axis in AXES))
    if key not in known:
        known[key] = _new_meshes(*key)
    for group in (*groups_of(known[key].named), *groups_of(known[key].sharding)):
        set_timeout(group, strategy.timeout_s)
    return known[key]


def _new_meshes(device_type: str, shape: tuple[int, ...]) -> Meshes:
    pp, dp_replicate, dp_shard, cp, tp = shape
    named = merged = init_device_mesh(device_type, shape, mesh_dim_names=AXES)
    if cp > 1:
        merged = init_device_mesh(device_type, (pp, dp_replicate, dp_shard * cp, 1, tp), mesh_dim_names=AXES)
    axes = ("dp_replicate", "dp_shard") if dp_replicate > 1 else ("dp_shard",)
    ranks = merged[(*axes, "tp")].mesh.movedim(-1, 0).contiguous()
    groups = [merged.get_group(axis) for axis in ("tp", *axes)]
    return Meshes(named, merged[axes], DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("tp", *axes)))
