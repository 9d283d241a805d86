"""Applying the plan's memory settings to a model."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from hyper_parallel.core.fully_shard.policies import OffloadPolicy
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.plan import Plan


class Activations:
    @contextmanager
    def step(self, metrics: MutableMapping[str, Any] | None) -> Iterator[None]:
        yield


def manage_activations(model: nn.Module, plan: Plan, meshes: Meshes, compile_blocks: bool) -> Activations:
    return Activations()


def offload_policy(plan: Plan) -> OffloadPolicy:
    return OffloadPolicy()
