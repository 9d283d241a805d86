"""Our checkpoints inside a Trainer's, with a stock optimizer's state by parameter name."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hyper_parallel.checkpoint.description import NoDescription
from hyper_parallel.checkpoint.restore import check_fits, restore_weights
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.checkpoint.saved import Checkpoint, open_checkpoint
from hyper_parallel.checkpoint.snapshot import named_tensors
from hyper_parallel.core.communication.agreement import gather_json, on_first_rank
from hyper_parallel.core.dtensor.layout import Sliceable, layout_of
from hyper_parallel.core.torch_private import local_of, without_compile
from hyper_parallel.errors import CheckpointError
from hyper_parallel.integration.optimizers import inner_optimizer, placed_like
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)

FOLDER = "hyper_parallel"

Folder = str | PathLike[str]

_NAME = "_hyper_parallel_name"
_NOT_RESTORED = ("params", "param_names", "fused", "foreach", "capturable")  # these belong to this run's machines


def name_parameters(model: nn.Module) -> None:
    """An optimizer is loaded without its model, so the parameters must know their names."""
    for name, tensor in named_tensors(without_compile(model)).items():
        if isinstance(tensor, nn.Parameter):
            setattr(tensor, _NAME, name)


def save_checkpoint(model: nn.Module, optimizer: Any, folder: Folder) -> None:
    """Call it on every rank. `optimizer` may be `None`."""
    name_parameters(model)
    tensors, state = ({}, {}) if optimizer is None else _by_name(inner_optimizer(optimizer))
    saver = Saver(without_compile(model), NoDescription())
    saver.save(Path(folder, FOLDER), 0, tensors, state)
    saver.wait()  # the Trainer deletes older checkpoints next


def load_model(model: nn.Module, folder: Folder) -> bool:
    """Call it on every rank. False if the checkpoint is not one of ours."""
    name_parameters(model)
    if not _is_there(Path(folder, FOLDER)):
        return False
    model, checkpoint = without_compile(model), open_checkpoint(Path(folder, FOLDER), dist.group.WORLD, only_model=True)
    check_fits(checkpoint, model, NoDescription().left_out(model))
    restore_weights(checkpoint, model)
    return True


def load_optimizer_and_scheduler(optimizer: Any, scheduler: Any, folder: Folder) -> None:
    """Call it on every rank. It creates the optimizer's state, from our checkpoint or from the stock Trainer's."""
    origins = None
    if optimizer is not None:
        origins = _load_optimizer(inner_optimizer(optimizer), Path(folder))
    if scheduler is not None and _is_there(path := Path(folder, SCHEDULER_NAME)):
        state = torch.load(path, map_location="cpu", weights_only=True)
        scheduler.load_state_dict(state if origins is None else _regrouped(state, *origins))


def _load_optimizer(optimizer: optim.Optimizer, folder: Path) -> tuple[list[int], int] | None:
    """Returns which saved group each of the optimizer's groups continues, and how many were saved."""
    if _is_there(folder / FOLDER):
        checkpoint = open_checkpoint(folder / FOLDER, dist.group.WORLD)
        if "groups" in checkpoint.manifest.state:
            return _load_ours(optimizer, checkpoint)
    elif _is_there(folder / OPTIMIZER_NAME):
        _load_stock(optimizer, folder / OPTIMIZER_NAME)
        return None
    if get_platform().get_rank() == 0:
        logger.warning("%s has no optimizer state that can be read here, so the optimizer starts afresh.", folder)
    return None


def _by_name(optimizer: optim.Optimizer) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """The state's tensors, and all else as plain data."""
    tensors: dict[str, dict[str, Tensor]] = {}
    numbers: dict[str, dict[str, Any]] = {}
    unsaved = []
    for param, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and (not value.ndim or local_of(value).shape == local_of(param).shape):
                tensors.setdefault(_name_of(param), {})[key] = value
            elif _is_plain(value):
                numbers.setdefault(_name_of(param), {})[key] = value
            else:
                unsaved.append(key)
    if unsaved := [key for keys in gather_json(unsaved, dist.group.WORLD) for key in keys]:
        raise CheckpointError(
            f"{type(optimizer).__name__}'s {unsaved[0]} is not shaped like its parameter, so it cannot be saved from "
            "shards. Use an element-wise optimizer such as AdamW, or set save_only_model."
        )
    groups = []
    for group in optimizer.param_groups:
        settings = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in group.items()}
        plain = {key: value for key, value in settings.items() if _is_plain(value)}
        groups.append(plain | {"params": list(map(_name_of, group["params"]))})
    return tensors, {"optimizer": type(optimizer).__name__, "groups": groups, "numbers": numbers}


def _load_ours(optimizer: optim.Optimizer, checkpoint: Checkpoint) -> tuple[list[int], int]:
    saved = checkpoint.manifest.state
    if saved["optimizer"] != type(optimizer).__name__:
        raise CheckpointError(
            f"{checkpoint.folder} has the state of {saved['optimizer']}, and this run uses "
            f"{type(optimizer).__name__}. Use the same optimizer, or start a new run from the saved model."
        )
    states = {name: dict(numbers) for name, numbers in saved["numbers"].items()}
    for saved_name, tensor in checkpoint.tensors("optimizer").items():
        name, _, key = saved_name.rpartition(".")
        states.setdefault(name, {})[key] = tensor if tensor.shape else tensor.whole()
    # The Trainer groups parameters by their mesh too, so another layout may have other groups.
    group_of = {name: index for index, group in enumerate(saved["groups"]) for name in group["params"]}
    origins = []
    for group in optimizer.param_groups:
        names = list(map(_name_of, group["params"]))
        if unknown := [name for name in names if name not in group_of]:
            raise CheckpointError(f"{checkpoint.folder} did not train {unknown[0]}. Train the same parameters.")
        origins.append(group_of[names[0]] if names else 0)
        _restore_group(optimizer, group, saved["groups"][origins[-1]], [states.get(name, {}) for name in names])
    return origins, len(saved["groups"])


def _load_stock(optimizer: optim.Optimizer, path: Path) -> None:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    own_groups, saved_groups = (
        [each for each in groups if each["params"]] for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if [len(group["params"]) for group in own_groups] != [len(group["params"]) for group in saved_groups]:
        raise CheckpointError(f"{path} groups the parameters in another way. Resume it once with sharding alone.")
    for group, saved_group in zip(own_groups, saved_groups, strict=True):
        _restore_group(optimizer, group, saved_group, [saved["state"].get(each, {}) for each in saved_group["params"]])


def _restore_group(
    optimizer: optim.Optimizer, group: dict[str, Any], saved: Mapping[str, Any], states: Sequence[Mapping[str, Any]]
) -> None:
    for key, value in saved.items():
        if key not in _NOT_RESTORED:
            group[key] = tuple(value) if isinstance(value, list) else value
    counts_on_device = group.get("fused") or group.get("capturable")
    for param, state in zip(group["params"], states, strict=True):
        for key, value in state.items():
            if hasattr(value, "shape") and key != "step" and tuple(value.shape) == layout_of(param).shape:
                value = _own_part(param, value, value.dtype)
            elif hasattr(value, "shape") and value.shape:
                raise CheckpointError(
                    f"The saved {key} has shape {list(value.shape)}, but its parameter has "
                    f"{list(layout_of(param).shape)}. Resume with the same model and an element-wise optimizer."
                )
            elif isinstance(value, Tensor):
                value = value.to(local_of(param).device if counts_on_device else "cpu", copy=True)
            optimizer.state[param][key] = value


def _own_part(param: Tensor, stock: Sliceable, dtype: torch.dtype) -> Tensor:
    local = torch.zeros_like(local_of(param), dtype=torch.promote_types(dtype, param.dtype), requires_grad=False)
    layout_of(param).take(stock, local)
    return placed_like(param, local)


def _regrouped(state: Mapping[str, Any], origins: Sequence[int], saved_groups: int) -> dict[str, Any]:
    """A scheduler's lists of rates have an entry for each group."""
    return {
        key: [value[index] for index in origins]
        if "lr" in key and isinstance(value, list) and len(value) == saved_groups
        else value
        for key, value in state.items()
    }


def _name_of(param: Tensor) -> str:
    if not hasattr(param, _NAME):
        raise CheckpointError(
            "The optimizer has a parameter that the sharded model lacks. Build it from the prepared model's parameters."
        )
    return getattr(param, _NAME)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _is_there(path: Path) -> bool:
    """As rank 0 sees it, so that all ranks go the same way."""
    return on_first_rank(path.exists, dist.group.WORLD)
