"""The arrangement of ranks: its arithmetic, and its process groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel.config import Strategy
from hyper_parallel.core.collectives import groups_of
from hyper_parallel.core.torch_private import set_timeout
from hyper_parallel.errors import ConfigError, one_of
from hyper_parallel.platform import Platform

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
"""Outermost first, so that the ranks which talk most are neighbours."""


@dataclass(frozen=True)
class Meshes:
    """Several views of the same ranks."""

    named: DeviceMesh
    """With all of `AXES`."""
    sharding: DeviceMesh
    """The ranks that hold the same tensors and see different tokens: replicas, if any, by `dp_shard` and `cp`."""
    parameters: DeviceMesh
    """`tp` by `sharding`, in the order in which a parameter is cut."""
    expert_sharding: DeviceMesh
    """What is left of `sharding` once `ep` has its ranks."""
    expert_parameters: DeviceMesh
    """`tp` by `ep` by `expert_sharding`. Without expert parallelism it is `parameters`."""


_known: WeakKeyDictionary[object, dict[tuple[str, tuple[int, ...], int], Meshes]] = WeakKeyDictionary()
_pipeline_groups: WeakKeyDictionary[ProcessGroup, dict[object, ProcessGroup | None]] = WeakKeyDictionary()


def resolve_degrees(strategy: Strategy, world_size: int) -> Strategy:
    """`strategy` with a number for `dp_shard`, checked against the number of ranks."""
    product = math.prod(degree for axis in AXES if (degree := getattr(strategy, axis)) != "auto")
    if strategy.dp_shard == "auto" and world_size % product == 0:
        strategy = strategy.model_copy(update={"dp_shard": world_size // product})
    elif product != world_size:
        factors = " x ".join(f"{axis}={getattr(strategy, axis)}" for axis in AXES)
        needed = f"a multiple of {product}" if strategy.dp_shard == "auto" else product
        raise ConfigError(
            f"parallel has {factors}, which needs {needed} ranks, but there are {world_size}. "
            "Change these degrees, or the number of ranks."
        )
    if (ranks := int(strategy.dp_shard) * strategy.cp) % strategy.ep:
        raise ConfigError(
            f"parallel.ep={strategy.ep} does not divide the {ranks} ranks of dp_shard={strategy.dp_shard} x "
            f"cp={strategy.cp}, which it takes its ranks from. Use more ranks, or ep={one_of(divisors(ranks))}."
        )
    return strategy


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def build_meshes(strategy: Strategy, platform: Platform) -> Meshes:
    """Models with the same degrees share them, since process groups are slow to make and never freed."""
    known = _known.setdefault(dist.group.WORLD, {})
    key = (platform.device_type, tuple(getattr(strategy, axis) for axis in AXES), strategy.ep)
    if key not in known:
        known[key] = _new_meshes(*key)
    for mesh in (known[key].named, known[key].sharding, known[key].expert_parameters):
        for group in groups_of(mesh):
            set_timeout(group, strategy.timeout_s)
    return known[key]


def groups_within_pipelines(meshes: Meshes, stages: Sequence[int], use: str, timeout_s: float) -> ProcessGroup | None:
    """The group of those ranks of this rank's pipeline, if it is one of them. Call it on every rank."""
    known = _pipeline_groups.setdefault(meshes.named["pp"].get_group(), {})
    key = (tuple(stages), use)
    if key not in known:
        members = meshes.named.mesh[list(stages)].flatten(1).T.tolist()
        known[key], _ = dist.new_subgroups_by_enumeration(members)
    if group := known[key]:
        set_timeout(group, timeout_s)
    return group


def _new_meshes(device_type: str, shape: tuple[int, ...], ep: int) -> Meshes:
    pp, dp_replicate, dp_shard, cp, tp = shape
    named = merged = init_device_mesh(device_type, shape, mesh_dim_names=AXES)
    if cp > 1:
        merged = init_device_mesh(device_type, (pp, dp_replicate, dp_shard * cp, 1, tp), mesh_dim_names=AXES)
    axes = ("dp_replicate", "dp_shard") if dp_replicate > 1 else ("dp_shard",)
    sharding, parameters = merged[axes], _with_first(merged, ("tp",), axes)
    if ep == 1:
        return Meshes(named, sharding, parameters, sharding, parameters)
    shape = (pp, dp_replicate, dp_shard * cp // ep, ep, tp)
    experts = init_device_mesh(device_type, shape, mesh_dim_names=("pp", "dp_replicate", "dp_shard", "ep", "tp"))
    return Meshes(named, sharding, parameters, experts[axes], _with_first(experts, ("tp", "ep"), axes))


def _with_first(mesh: DeviceMesh, inner: tuple[str, ...], outer: tuple[str, ...]) -> DeviceMesh:
    """The innermost axes of `mesh`, from the last one backwards, and then some `outer` ones."""
    in_mesh_order, names = (*outer, *reversed(inner)), (*inner, *outer)
    ranks = mesh[in_mesh_order].mesh.permute(*map(in_mesh_order.index, names)).contiguous()
    groups = [mesh.get_group(axis) for axis in names]
    return DeviceMesh.from_group(groups, mesh.device_type, ranks, mesh_dim_names=names)
