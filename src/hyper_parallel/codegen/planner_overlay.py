"""The audit plan: the training plan, with every trainable parameter listed under exactly one module."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate

from hyper_parallel.core.modules import joined
from hyper_parallel.distributed import Plan, ShardingPlanner
from hyper_parallel.distributed.apply import planning_only
from hyper_parallel.distributed.plan import ParamRole
from hyper_parallel.distributed.recipe_spec import ModuleShardingSpec
from hyper_parallel.errors import ConfigError

_SPLIT_ROLES = (ParamRole.COLUMN, ParamRole.ROW, ParamRole.FUSED, ParamRole.EMBEDDING, ParamRole.HEAD)
_LAYERS_OF_AN_MLP = ("linear_fc1", "linear_fc2")


class CodegenShardingPlanner(ShardingPlanner):
    """Decides what `ShardingPlanner` decides. Only the listing in the plan's `modules` differs."""

    def plan(self, model: nn.Module, findings: dict[Any, Any] | None = None) -> Plan:
        plan = super().plan(model, findings)
        # A parameter that several modules list stays with the innermost, and a tied one under its first name.
        listings = [(owner, name) for owner, spec in plan.modules.items() for name in spec.params]
        listed: dict[nn.Parameter, tuple[str, str]] = {}
        for listing in sorted(listings, key=lambda each: (joined(*each) not in plan.parameters, -len(each[0]))):
            listed.setdefault(model.get_parameter(joined(*listing)), listing)
        kept = set(listed.values())
        specs = {
            owner: replace(spec, params={name: each for name, each in spec.params.items() if (owner, name) in kept})
            for owner, spec in plan.modules.items()
        }

        for name, param in model.named_parameters():
            if param.requires_grad and param not in listed:
                planned, owner = plan.parameters[name], _owner_of(name)
                if planned.role in _SPLIT_ROLES or any(each != Replicate() for each in planned.placements.values()):
                    raise ConfigError(
                        f"{name} has the split role {planned.role}, but no boundary covers it. "
                        "Name the module that owns it in parallel.plan_overrides."
                    )
                spec = specs.setdefault(owner, ModuleShardingSpec(is_boundary=False))
                spec.params[name.removeprefix(f"{owner}.")] = dict(planned.placements)
        in_order = {name: specs[name] for name, _ in model.named_modules() if name in specs}
        return plan.model_copy(update={"modules": in_order})


@contextmanager
def use_codegen_planner_overlay() -> Iterator[None]:
    """In the block, `parallelize(model, strategy, world_size=N)` only attaches an audit plan, for `plan_of`."""
    token = planning_only.set(CodegenShardingPlanner)
    try:
        yield
    finally:
        planning_only.reset(token)


def _owner_of(parameter: str) -> str:
    path = parameter.split(".")[:-1]
    return ".".join(path[: next((place for place, name in enumerate(path) if name in _LAYERS_OF_AN_MLP), None)])
