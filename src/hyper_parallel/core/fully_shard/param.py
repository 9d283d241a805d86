"""One parameter in its two forms, and the module attributes that hold it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from hyper_parallel.core.buffers import with_own_storage
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.dtensor.split import share_of, staging_of
from hyper_parallel.core.fully_shard.cut import Cut
from hyper_parallel.core.fully_shard.distributed_param import DataAxes, Distribution
from hyper_parallel.core.stale_optimizers import mark_replaced
from hyper_parallel.core.torch_private import (
    DTensorMaker,
    local_of,
    parameter_slots,
    set_local,
    share_post_accumulate_hooks,
)
from hyper_parallel.errors import ConfigError


@dataclass
class ParamModuleInfo:
    """Where a parameter is registered: its first owner, and the modules tied to it."""

    module: nn.Module
    param_name: str
    shared_modules: list[nn.Module] = field(default_factory=list)
    shared_param_names: list[str] = field(default_factory=list)

    def slots(self) -> list[tuple[nn.Module, str]]:
        return [(self.module, self.param_name), *zip(self.shared_modules, self.shared_param_names, strict=True)]

    def add(self, module: nn.Module, name: str) -> None:
        if (module, name) not in self.slots():
            self.shared_modules.append(module)
            self.shared_param_names.append(name)


class ShardedParam:
    """Cuts `param` along `dim` over the last of `axes`, or replicates it if `dim` is `None`."""

    def __init__(
        self,
        name: str,
        param: nn.Parameter,
        info: ParamModuleInfo,
        axes: DataAxes,
        dim: int | None,
        home: torch.device,
        is_cast: bool,
        gathers_in_fp8: bool = False,
    ) -> None:
        self.name, self.info, self.is_cast, self.share = name, info, is_cast, share_of(param)
        self.gathers_in_fp8, self.mesh, mesh, held = gathers_in_fp8, axes.mesh, axes.mesh, local_of(param).detach()
        is_distributed = isinstance(param, DTensor) or axes.whole_mesh is not None
        self._distribution = Distribution(name, param, axes) if is_distributed else None
        last: Placement = Replicate() if dim is None else Shard(dim)
        placements = (*[Replicate()] * (mesh.ndim - 1), last)
        self.cut = Cut(held.shape, dim or 0, 1 if dim is None else mesh.shape[-1])
        self.rank = 0 if dim is None else mesh.get_local_rank(mesh.ndim - 1)

        shard = self.cut.shard_of(held, self.rank)
        shard = shard.to(param.device if param.is_meta else home, copy=True, memory_format=torch.contiguous_format)

        self.as_dtensor = DTensorMaker(mesh, placements, held.shape)
        self.layout = layout_of(self.as_dtensor(shard))
        self._stock_placements: tuple[Placement, ...] | None = None
        if self._distribution is not None:
            self.as_dtensor, self.layout = self._distribution.sharded(dim), self._distribution.around(self.layout)
        elif self.share is not None:
            self.layout, splits = self.layout.within(self.share), self.share.splits
            placements = (*(Replicate() if split is None else Shard(split.dim) for split in splits), *placements)
            if all(split is None or split.is_chunked for split in splits):
                self.as_dtensor = DTensorMaker(self.share.mesh, placements, torch.Size(self.layout.shape))
            else:  # no placement says where these values belong, so the `DTensor` is only the rank's share
                self._stock_placements = placements
        if staging := staging_of(param):
            self.layout = self.layout.staged(staging)

        self.sharded = nn.Parameter(self.as_dtensor(shard), param.requires_grad)
        set_local(self.sharded, shard)  # not a view of it, which would count as an alias
        vars(self.sharded).update(vars(param))
        share_post_accumulate_hooks(param, self.sharded)
        self.layout.attach_to(self.sharded)
        self.unsharded: nn.Parameter | None = None
        self.is_trainable = param.requires_grad
        self._bound: Tensor | None = None
        self._address: int | None = None

    @property
    def shard(self) -> Tensor:
        return local_of(self.sharded)

    @property
    def has_gather_extension(self) -> bool:
        return hasattr(self.shard, "fsdp_pre_all_gather")

    def publish(self, whole: Tensor) -> None:
        """Make the all-gathered `whole` the unsharded parameter, in the form that the module had it in."""
        whole = whole if self._distribution is None else self._distribution.as_dtensor(whole)
        self.unsharded = nn.Parameter(whole, self.is_trainable)
        mark_replaced(self.unsharded)  # an optimizer that is built after a forward may hold it

    def take_gradient(self) -> Tensor | None:
        """That of the unsharded parameter, as a plain tensor."""
        if self.unsharded is None or (gradient := self.unsharded.grad) is None:
            return None
        self.unsharded.grad = None
        return gradient.to_dense() if self._distribution is None else self._distribution.local_gradient(gradient)

    def show(self, form: Tensor | None) -> None:
        """Register `form` with every module that holds this parameter."""
        self._follow_requires_grad()
        parameter_slots(self.info.module)[self.info.param_name] = form
        for module, name in self.info.slots()[1:] if self.info.shared_modules else ():
            parameter_slots(module)[name] = form

    @torch.no_grad()
    def bind(self, storage: Tensor | None) -> None:
        """Move the shard into the transport's `storage`, if there is any for it."""
        if storage is not None:
            shard = with_own_storage(storage).copy_(self.shard)
            if shard.device != self.sharded.device:  # the `DTensor` has a device of its own, which gradients must match
                self.sharded.data = self.as_dtensor(shard)
            set_local(self.sharded, shard)
        self._bound, self._address = self.shard, None if storage is None else self.shard.data_ptr()
        self.layout.attach_to(self.sharded)

    def unbind(self) -> None:
        self._bound = self.unsharded = None

    def follow_module(self) -> bool:
        """Take over what the user did to the parameter since the last pass. False if it needs binding anew."""
        held, tied = parameter_slots(self.info.module).get(self.info.param_name), self.info.shared_modules
        if tied and any(parameter_slots(module).get(name) is not held for module, name in self.info.slots()):
            raise ConfigError(
                f"{self.name} was tied to another parameter when it was sharded, and is no longer. "
                "Untie it before fully_shard, or tie it again."
            )
        if held is not self.sharded and held is not self.unsharded:
            self.replace(held)
        self._follow_requires_grad()
        # The address changes if another model has a parameter on the same memory, and has taken it along.
        return self.shard is self._bound and (self._address is None or self._address == self.shard.data_ptr())

    def replace(self, value: Tensor | None) -> None:
        """Make `value` the sharded parameter, in every module that holds this one."""
        conformed = None if value is None else self.conform(value)
        if value is None or conformed is None:
            found = "removed" if value is None else f"replaced by a tensor of shape {tuple(value.shape)}"
            raise ConfigError(
                f"{self.name}, of shape {self.layout.shape}, was {found} after it was sharded. "
                "Change the model's parameters before fully_shard."
            )
        if conformed is not value or not isinstance(value, nn.Parameter):
            value = nn.Parameter(conformed, value.requires_grad)
        if value is not self.sharded:
            mark_replaced(self.sharded)
        self.sharded = value
        self.layout.attach_to(value)
        self.show(value)

    def conform(self, value: Tensor) -> DTensor | None:
        """`value` placed like this parameter, from a `DTensor`, this rank's shard or the stock tensor."""
        if isinstance(value, DTensor):
            if self.as_dtensor.could_have_made(value):
                return value
            if value.shape != self.layout.shape:
                return None
            value = value.full_tensor()
        shard_shape = self.cut.shard_shape(self.rank)
        if value.shape == shard_shape:
            return self.as_dtensor(value.detach().contiguous())
        if value.shape == self.layout.shape:
            shard = value.new_empty(shard_shape)
            self.layout.take(value, shard)
            return self.as_dtensor(shard)
        return None

    def in_stock_form(self, saved: Tensor) -> Tensor:
        """The entry of a `state_dict` as a `DTensor` of the stock tensor. It may take a copy, and all ranks."""
        if self.share is None or self._stock_placements is None:
            return saved
        local = local_of(saved)
        stock = local.new_empty(self.layout.shape) if local.is_meta else self.layout.assemble(local)
        return distribute_tensor(stock, self.share.mesh, self._stock_placements, src_data_rank=None)

    def _follow_requires_grad(self) -> None:
        # The user changes whichever form the module held at the time.
        sharded, unsharded = self.sharded, self.sharded if self.unsharded is None else self.unsharded
        if not sharded.requires_grad == unsharded.requires_grad == self.is_trainable:
            self.is_trainable = not self.is_trainable
            sharded.requires_grad_(self.is_trainable)
            unsharded.requires_grad_(self.is_trainable)
