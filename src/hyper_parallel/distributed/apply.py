"""`parallelize`: plan a stock model and apply the plan to it, in place."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.config import MemoryConfig, Strategy
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.distributed.data_parallel import agree_on_weights, shard_data_parallel
from hyper_parallel.distributed.mesh import build_mesh
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.distributed.planner import ShardingPlanner
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.loss import LanguageModelLoss
from hyper_parallel.platform import get_platform

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_hyper_parallel"


@dataclass(frozen=True)
class Parallelism:
    """What `parallelize` attaches to a model."""

    plan: Plan
    mesh: DeviceMesh
    loss: LanguageModelLoss


def parallelize(
    model: Model,
    strategy: Strategy | None = None,
    *,
    memory: MemoryConfig | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
) -> Model:
    """Spread a transformers model, or a peft model around one, over all ranks, and return it.

    Parameter names and ties stay as they are. A model with weights keeps those of rank 0; one on the
    meta device needs `to_empty` and weights afterwards. Build the optimizer after this call.
    """
    if hasattr(model, _ATTRIBUTE):
        raise ConfigError(f"This {type(model).__name__} is parallel already. Call parallelize on a model once.")
    platform = get_platform()
    plan = ShardingPlanner(strategy or Strategy(), platform.get_world_size(), memory).plan(model)
    platform.join_world(plan.strategy.timeout_s)
    mesh = build_mesh(plan.strategy, platform)
    agree_on_weights(model, mesh)
    shard_data_parallel(model, plan, mesh, mp_policy or MixedPrecisionPolicy())
    loss = LanguageModelLoss(model, platform, chunked=plan.memory.loss == "chunked")
    vars(model)[_ATTRIBUTE] = Parallelism(plan, mesh, loss)
    return model


def plan_of(model: nn.Module) -> Plan:
    """The plan that `parallelize` applied to `model`."""
    return parallelism_of(model).plan


def parallelism_of(model: nn.Module) -> Parallelism:
    if not hasattr(model, _ATTRIBUTE):
        raise ConfigError(f"This {type(model).__name__} has no plan. Call parallelize(model, strategy) first.")
    return getattr(model, _ATTRIBUTE)
