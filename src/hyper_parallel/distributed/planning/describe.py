"""From a plan's regions to what it says of each parameter and each boundary."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import nn
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.core.modules import enclosing, joined
from hyper_parallel.distributed.plan import ParameterPlan, ParamRole, Plan, Region
from hyper_parallel.distributed.planning.overrides import check_ends, check_experts
from hyper_parallel.distributed.recipe_spec import FIRST_TENSOR, ModuleShardingSpec, NamedPlacement
from hyper_parallel.models.analysis import is_norm
from hyper_parallel.models.projections import as_projection, is_fused_experts

_ROLE_BY_KIND = {
    "embedding": ParamRole.EMBEDDING,
    "head": ParamRole.HEAD,
    "experts": ParamRole.EXPERT,
    "row": ParamRole.ROW,
}


def describe_parameters(
    model: nn.Module, plan: Plan, on_own_tokens: Collection[str], stages: Mapping[str, tuple[int, ...]]
) -> dict[str, ParameterPlan]:
    """`on_own_tokens` names the parameters that sequence parallelism uses on a part of the tokens."""
    roles = _unsplit_roles(model)
    splits: dict[nn.Parameter, Split] = {}
    partial = {model.get_parameter(name) for name in on_own_tokens}
    for owner, region in plan.regions:
        module = model.get_submodule(owner)
        partial.update(module.get_parameter(name) for name in region.partial)
        for name, split in region.splits.items():
            if (param := module.get_parameter(name)) not in splits:  # a tied table is the embedding
                splits[param] = split
                roles[param] = roles[param] if roles[param] in (ParamRole.NORM, ParamRole.BIAS) else _role(region, name)
        row = as_projection(module.get_submodule(region.exit))
        if plan.fuses_token_split(owner, region) and row and row.base.bias is not None:
            partial.add(row.base.bias)
    if plan.strategy.tp == 1:
        splits, partial = {}, set()
    unit_of = {param: name for name in reversed(plan.blocks) for param in model.get_submodule(name).parameters()}
    expert_splits = {}
    for layer in plan.experts:
        for name, split in layer.splits.items():
            param = model.get_parameter(joined(layer.name, name))
            expert_splits[param], unit_of[param], roles[param] = split, layer.name, ParamRole.EXPERT
    return {
        name: ParameterPlan(
            shape=tuple(param.shape),
            trainable=param.requires_grad,
            unit=unit_of.get(param, ""),
            role=roles[param],
            placements=_on_tp(_placement(splits.get(param))) | {"ep": _placement(expert_splits.get(param))},
            split=splits.get(param),
            has_partial_gradient=param in partial,
            expert_split=expert_splits.get(param),
            stages=stages.get(name, (0,)),
        )
        for name, param in model.named_parameters()
    }


def describe_boundaries(
    model: nn.Module, plan: Plan, asked: Mapping[str, ModuleShardingSpec], derive: bool
) -> dict[str, ModuleShardingSpec]:
    """`plan` has its parameters by now."""
    regions, planned = dict(plan.regions), {model.get_parameter(name): each for name, each in plan.parameters.items()}
    blocks, gathering = set(plan.blocks), set(plan.whole_sequence)
    within_blocks, owners = regions.keys() - blocks, {*regions, *asked} if derive else set()
    specs, experts = {}, {layer.name for layer in plan.experts}
    for name, module in model.named_modules():
        is_outer_norm = (
            is_norm(module) and not enclosing(name, within_blocks) and any(True for _ in module.parameters())
        )
        if name in asked or name in experts or (derive and (name in regions or name in gathering or is_outer_norm)):
            params = {
                own: planned[param].placements
                for own, param in module.named_parameters()
                if len(enclosing(joined(name, own), owners) or "") <= len(name)
            }
            specs[name] = replace(_ends(plan, name, regions.get(name), blocks, gathering), params=params)
            if name in asked:
                check_ends(name, asked[name], specs[name])
                check_experts(
                    name,
                    asked[name],
                    {own: planned[p].placements for own, p in module.named_parameters(remove_duplicate=False)},
                )
                specs[name].is_boundary = asked[name].is_boundary
    return specs


def _ends(plan: Plan, name: str, region: Region | None, blocks: set[str], gathering: set[str]) -> ModuleShardingSpec:
    strategy, whole = plan.strategy, Replicate()
    is_in_block, is_in_gathering = enclosing(name, blocks), enclosing(name, gathering)
    outside: Placement = Shard(1) if strategy.sp and is_in_block and not is_in_gathering else whole
    consumed = produced = whole if name in gathering else outside
    if region is not None and strategy.tp > 1:
        consumed = Shard(-1) if region.kind == "row" else whole
        produced = Shard(-1) if region.kind in ("column", "head") else Partial()

    def end(on_tp: Placement) -> dict[str, NamedPlacement]:
        return {FIRST_TENSOR: _on_tp(on_tp) | {"cp": Shard(1) if strategy.cp > 1 else whole}}

    return ModuleShardingSpec(in_src=end(outside), in_dst=end(consumed), out_src=end(produced), out_dst=end(outside))


def _placement(split: Split | None) -> Placement:
    return Replicate() if split is None else Shard(split.dim)


def _on_tp(placement: Placement) -> NamedPlacement:
    return {"tp": placement, "cp": Replicate(), "ep": Replicate()}


def _role(region: Region, name: str) -> ParamRole:
    if region.kind in _ROLE_BY_KIND:
        return _ROLE_BY_KIND[region.kind]
    if region.exit and name.startswith(f"{region.exit}."):
        return ParamRole.ROW
    return ParamRole.FUSED if len(region.splits[name].ranges[0]) > 1 else ParamRole.COLUMN


def _unsplit_roles(model: nn.Module) -> dict[nn.Parameter, ParamRole]:
    roles = dict.fromkeys(model.parameters(), ParamRole.REPLICATED)
    for module in model.modules():
        if any(is_fused_experts(child) for child in module.children()):
            for name, child in module.named_children():
                if is_fused_experts(child) or name in ("gate", "router"):
                    role = ParamRole.EXPERT if is_fused_experts(child) else ParamRole.ROUTER
                    roles |= dict.fromkeys(child.parameters(), role)
        for name, param in module.named_parameters(recurse=False):
            if is_norm(module):
                roles[param] = ParamRole.NORM
            elif name.endswith("bias") and roles[param] is ParamRole.REPLICATED:
                roles[param] = ParamRole.BIAS
    return roles
