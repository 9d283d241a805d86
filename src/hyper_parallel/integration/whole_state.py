"""Between a sharded model and its whole tensors on rank 0, one tensor at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.pretrained import is_saved_with_adapter
from hyper_parallel.core.communication.agreement import broadcast_json, on_first_rank
from hyper_parallel.core.communication.collectives import all_ranks, broadcast_over
from hyper_parallel.core.communication.patience import on_first_rank_outside_timeout
from hyper_parallel.core.dtensor.layout import assemble, layout_of
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.core.torch_private import local_of, without_compile
from hyper_parallel.errors import ModelError, RunError
from hyper_parallel.integration.optimizers import placed_like
from hyper_parallel.platform import get_platform


@torch.no_grad()
def fsdp2_load_full_state_dict(
    accelerator: Any, model: nn.Module, full_sd: Mapping[str, Tensor], cpu_offload: bool = False
) -> nn.Module:
    """Give each rank its shards of rank 0's `full_sd`. Call it on every rank; the others' `full_sd` is not read.

    Tensors take the model's types, except that float8 stays float8. The model's parameters may be on the meta device.
    """
    names_of = _names_by_tensor(model.state_dict(keep_vars=True))
    sources = on_first_rank(partial(_find_sources, names_of, full_sd), dist.group.WORLD)
    for target, names in names_of.items():
        name, type_name = sources[names[0]]
        layout, dtype = layout_of(target), getattr(torch, type_name)
        is_sharded = isinstance(target, DTensor)
        device = get_platform(target.device_mesh.device_type).device if is_sharded else accelerator.device  # type: ignore[attr-defined]
        whole = torch.empty(layout.shape, dtype=dtype, device=device)
        if get_platform().get_rank() == 0:
            whole.copy_(full_sd[name])
        broadcast_over(whole, all_ranks())
        local = whole.new_empty(local_of(target).shape, device="cpu" if cpu_offload and is_sharded else device)
        layout.take(whole, local)
        _set_values(target, local)
    return model


@torch.no_grad()
def share_ties_and_buffers(model: nn.Module) -> None:
    """Rank 0's, for ranks that have not loaded the model. No state dict has the ties, or all of the buffers."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            _assign(model, name, buffer := torch.empty_like(buffer, device="cpu"))
        broadcast_over(buffer, all_ranks())
    ties = _names_by_tensor(dict(model.named_parameters(remove_duplicate=False))).values()
    for first, *others in broadcast_json([names for names in ties if names[1:]], dist.group.WORLD):
        for name in others:
            _assign(model, name, model.get_parameter(first))


def leave_weights_to_first_rank(model: nn.Module) -> dict[str, Tensor]:
    """Put the parameters on the meta device, and on rank 0 return the state from before."""
    state = model.state_dict() if get_platform().get_rank() == 0 else {}
    share_ties_and_buffers(model)
    for param, names in _names_by_tensor(dict(model.named_parameters(remove_duplicate=False))).items():
        on_meta = nn.Parameter(torch.empty_like(param, device="meta"), param.requires_grad)
        for name in names:
            _assign(model, name, on_meta)
    return state


@torch.no_grad()
def gather_to_first_rank(model: nn.Module, is_needed: Callable[[str, Tensor], bool]) -> dict[str, Tensor]:
    """The stock state dict on rank 0's host, with its ties. Call it on every rank; the others get an empty one."""
    state = model.state_dict(keep_vars=True)
    wholes: dict[str, Tensor] = {}
    for tensor, names in _names_by_tensor(state).items():
        if any(is_needed(name, tensor) for name in names):
            whole = assemble(tensor, owner=0) if isinstance(tensor, DTensor) else tensor.detach()
            if get_platform().get_rank() == 0:
                wholes |= dict.fromkeys(names, whole.cpu())
    return {name: wholes[name] for name in state if name in wholes}


def write_on_first_rank(model: nn.Module, write: Callable[[dict[str, Tensor]], object]) -> None:
    """Gather what `save_pretrained` needs of `model`, and give it to `write` there. All ranks wait for that."""
    model = without_compile(model)
    state = gather_to_first_rank(
        model, is_saved_with_adapter(model) if isinstance(model, PeftModel) else lambda *_: True
    )

    def work() -> None:
        try:
            write(state)
        except OSError as error:
            raise RunError(f"The model could not be written: {error}.") from None

    on_first_rank_outside_timeout(work)


def _names_by_tensor(tensors: Mapping[str, Tensor]) -> dict[Tensor, list[str]]:
    """In the order of their names, which is the same on all ranks however each built its model."""
    return names_by_tensor({name: tensors[name] for name in sorted(tensors)})


def _find_sources(names_of: Mapping[Tensor, list[str]], full_sd: Mapping[str, Tensor]) -> dict[str, tuple[str, str]]:
    """For each of the model's tensors, its key in `full_sd` and the type that it will have."""
    sources = {}
    for target, names in names_of.items():
        name, shape = next((name for name in names if name in full_sd), None), layout_of(target).shape
        if name is None or full_sd[name].is_meta:
            raise ModelError(f"Rank 0 has no values for {names[0]}. Load the whole model there.")
        source = full_sd[name]
        if source.shape != shape:
            raise ModelError(f"{name} has shape {list(source.shape)} on rank 0, but the model needs {list(shape)}.")
        is_float8 = source.is_floating_point() and source.element_size() == 1
        sources[names[0]] = name, str(source.dtype if is_float8 else target.dtype).removeprefix("torch.")
    return sources


def _set_values(target: Tensor, local: Tensor) -> None:
    """`target` stays the same object, so ties and optimizers still hold."""
    held = local_of(target)
    if (held.device, held.dtype) == (local.device, local.dtype):
        held.copy_(local)
        return
    local = placed_like(target, local)
    replacement = nn.Parameter(local, target.requires_grad) if isinstance(target, nn.Parameter) else local
    vars(replacement).update(vars(target))
    torch.utils.swap_tensors(target, replacement)


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    holder, _, slot = name.rpartition(".")
    setattr(model.get_submodule(holder), slot, tensor)
