"""Putting a checkpoint back, on any layout. Each rank reads only its own boxes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.saved import Checkpoint
from hyper_parallel.checkpoint.snapshot import named_tensors, random_states
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.optimizer.blocks import SCALES, Blocks
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.errors import CheckpointError
from hyper_parallel.platform import get_platform


def check_fits(checkpoint: Checkpoint, model: nn.Module, left_out: Collection[str]) -> None:
    """Raise unless the checkpoint has each tensor of `model`, which may be on the meta device."""
    saved = checkpoint.manifest.tensors.get("weights", {})
    for name, tensor in named_tensors(model).items():
        shape = layout_of(tensor).shape
        if name not in left_out and 0 not in shape and (name not in saved or saved[name].shape != shape):
            found = f"has it in shape {list(saved[name].shape)}" if name in saved else "lacks it"
            raise CheckpointError(
                f"The model has {name} in shape {list(shape)}, but {checkpoint.folder} {found}. "
                "Use the model and the version of transformers that it was saved with."
            )


def restore_weights(checkpoint: Checkpoint, model: nn.Module) -> None:
    """What the checkpoint leaves out stays as it is."""
    saved = checkpoint.tensors("weights")
    for name, tensor in named_tensors(model).items():
        if name in saved:
            layout_of(tensor).take(saved[name], local_of(tensor))


@torch.no_grad()
def restore_optimizer(
    checkpoint: Checkpoint, params: Mapping[str, Tensor], state_of: Callable[[str], Mapping[str, Tensor]]
) -> None:
    """`state_of` makes a parameter's state. What another kind of optimizer saved in its place is passed over."""
    saved: defaultdict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for saved_name, tensor in checkpoint.tensors("optimizer").items():
        name, _, key = saved_name.rpartition(".")
        saved[name][key] = tensor
    for name, param in params.items():
        if name in saved and (state := state_of(name)).keys() == saved[name].keys():
            for key, into in state.items():
                if key == SCALES:
                    Blocks(layout_of(param)).take(saved[name][key], into)
                elif into.ndim:
                    layout_of(param).take(saved[name][key], local_of(into))
                else:
                    local_of(into).copy_(saved[name][key].whole())


def restore_random_state(checkpoint: Checkpoint) -> bool:
    """Give each rank the generators of the rank with its number, if there were as many on the same kind of device."""
    platform, saved = get_platform(), checkpoint.tensors("random")
    shapes = {kind: (platform.get_world_size(), len(state)) for kind, state in random_states().items()}
    if shapes != {kind: rows.shape for kind, rows in saved.items()}:
        return False
    platform.set_random_state([saved[kind].narrow(0, platform.get_rank(), 1).whole()[0] for kind in shapes])
    return True
