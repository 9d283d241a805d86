"""Which unit owns which parameter."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel.core.dtensor.layout import is_sharded_by_us
from hyper_parallel.core.fully_shard.distributed_param import DataAxes
from hyper_parallel.core.fully_shard.hooks import Site
from hyper_parallel.core.fully_shard.options import ShardOptions
from hyper_parallel.core.fully_shard.param import ParamModuleInfo, ShardedParam
from hyper_parallel.core.fully_shard.unit import Unit
from hyper_parallel.core.stale_optimizers import mark_replaced
from hyper_parallel.core.torch_private import is_under_ddp, own_mesh_of
from hyper_parallel.errors import ConfigError

PlacementFn = Callable[[nn.Parameter], Any]
"""Gives a `Shard`, `None`, or torch's `ShardPlacementResult`."""

# A module outside a unit may still hold the stock parameter that the unit replaced: a tied head, say.
_replaced: WeakIdKeyDictionary = WeakIdKeyDictionary()


@dataclass
class Claim:
    """The parameters under some modules that no unit inside them owns."""

    own: dict[nn.Parameter, tuple[str, ParamModuleInfo]] = field(default_factory=dict)
    tied: list[tuple[Unit, ShardedParam, nn.Module, str]] = field(default_factory=list)
    """Slots that hold a parameter which another unit owns."""


def find_claim(modules: Sequence[nn.Module], inner_sites: Sequence[Site], ignored: Collection[nn.Parameter]) -> Claim:
    owners = {id(param.sharded): (site.unit, param) for site in inner_sites for param in site.unit.params}
    ours, claim = {module for site in inner_sites for module in site.modules}, Claim()
    for prefix, module in (named for root in modules for named in root.named_modules(_left_to_torch(root, ours))):
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param in ignored:
                continue
            path = f"{prefix}.{name}".lstrip(".")
            if owner := owners.get(id(param)) or _owner_of_replaced(param):
                if (module, name) not in owner[1].info.slots():
                    claim.tied.append((*owner, module, name))
            elif is_sharded_by_us(param):
                raise ConfigError(f"{path} is sharded already. Apply fully_shard to inner modules before outer ones.")
            else:
                claim.own.setdefault(param, (path, ParamModuleInfo(module, name)))[1].add(module, name)
    return claim


def _left_to_torch(root: nn.Module, ours: Collection[nn.Module]) -> set[nn.Module]:
    """The modules whose gradients torch's `replicate()` or its own `fully_shard` reduces."""
    return {
        each
        for each in root.modules()
        if is_under_ddp(each) or (isinstance(each, fsdp.FSDPModule) and each not in ours)
    }


def make_unit(
    name: str,
    claim: Claim,
    options: ShardOptions,
    axes: DataAxes,
    placement_fn: PlacementFn | None,
    replicated: Collection[nn.Parameter],
    uncast: Collection[nn.Parameter],
    in_fp8: Collection[nn.Parameter] = (),
) -> Unit:
    """Shard the claimed parameters. If this raises, the modules are as they were."""
    params = []
    for stock, (path, info) in claim.own.items():
        is_whole = stock in replicated or stock.ndim == 0
        own_axes, dim = (axes, None) if is_whole else _placed(path, stock, options, axes, placement_fn)
        if stock in in_fp8:
            _check_for_fp8(path, stock, options)
        how = stock not in uncast, stock in in_fp8
        params.append(ShardedParam(path, stock, info, own_axes, dim, options.home, *how))
    unit = Unit(name, params, options)
    for stock, param in zip(claim.own, params, strict=True):
        _replaced[stock] = ref(unit), ref(param)
        mark_replaced(stock)
        param.show(param.sharded)
    for _, param, module, slot in claim.tied:
        param.info.add(module, slot)
        param.show(param.sharded)
    return unit


def _check_for_fp8(path: str, param: nn.Parameter, options: ShardOptions) -> None:
    if not param.is_floating_point() or param.itemsize == 1 or hasattr(param, "fsdp_pre_all_gather"):
        raise ConfigError(f"{path} is no plain tensor of floats that fp8 narrows. Leave it out of fp8_gather_params.")
    options.refuse_peer_memory("fp8_gather_params")


def _owner_of_replaced(stock: nn.Parameter) -> tuple[Unit, ShardedParam] | None:
    unit, param = (weak() for weak in _replaced[stock]) if stock in _replaced else (None, None)
    return (unit, param) if unit and param else None


def _placed(
    path: str, param: nn.Parameter, options: ShardOptions, axes: DataAxes, placement_fn: PlacementFn | None
) -> tuple[DataAxes, int | None]:
    placement = placement_fn(param) if placement_fn else None
    if own := own_mesh_of(placement):
        placement, axes = own[0], DataAxes.of(*own[1:])
    if options.post_forward_size and axes.mesh != options.mesh:
        raise ConfigError(f"{path} has a mesh of its own, for which reshard_after_forward must be True or False.")
    return axes, None if axes.only_replicates else _shard_dim(path, param, placement)


def _shard_dim(path: str, param: nn.Parameter, placement: Any) -> int:
    if placement is None:
        return 0
    if not isinstance(placement, Shard) or not -param.ndim <= placement.dim < param.ndim:
        raise ConfigError(
            f"shard_placement_fn returned {placement!r} for {path}, of shape {tuple(param.shape)}. "
            f"Return None or Shard(0) to Shard({param.ndim - 1}); to replicate it, list it in replicate_params."
        )
    return placement.dim % param.ndim
