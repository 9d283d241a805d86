"""Operations on what a rank holds of `DTensor`s, with no propagation of placements and no collectives."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from hyper_parallel.core.dtensor.layout import placed_gradient
from hyper_parallel.core.nested import map_tensors
from hyper_parallel.core.torch_private import local_of, with_spec_of

_OF_THE_PARAMETER = ("__get__", "__set__", "__delete__", "backward", "requires_grad_", "register_hook", "retain_grad")
_OF_THE_VALUES = (Tensor.shape, Tensor.T, Tensor.mT)
_WAS_SKIPPED = "_hyper_parallel_dispatch_was_skipped"


class SkipDTensorDispatch(TorchFunctionMode):
    """In this context an operation acts on the local shards of its `DTensor`s, and new results are plain tensors.

    Attributes such as `grad` stay those of the `DTensor`, but `shape` is the shard's. Reading a `grad` that is placed
    otherwise than its parameter redistributes it, so all ranks must.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.grad.__get__:  # type: ignore[union-attr]
            return placed_gradient(*args)
        if function.__name__ in _OF_THE_PARAMETER and getattr(function, "__self__", None) not in _OF_THE_VALUES:
            return function(*args, **kwargs or {})
        owners: dict[int, Tensor] = {}

        def shard_of(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DTensor):
                return tensor
            shard = tensor.to_local() if tensor.requires_grad and torch.is_grad_enabled() else local_of(tensor)
            owners[id(shard)], vars(tensor)[_WAS_SKIPPED] = tensor, True
            return shard

        local_args, local_kwargs = map_tensors(shard_of, (args, kwargs or {}))
        result = function(*local_args, **local_kwargs)
        is_in_place = function.__name__.endswith("_") and id(result) in owners  # `p += x` assigns its result to `p`
        return owners[id(result)] if is_in_place else result


def _distribute_state(optimizer: Optimizer, *_: Any) -> None:
    """A checkpoint would take the plain state that a step in the context makes for copies, and save one rank's."""
    for param, state in optimizer.state.items():
        for name, value in state.items() if hasattr(param, _WAS_SKIPPED) else ():
            if type(value) is Tensor and value.ndim and value.shape == local_of(param).shape:
                state[name] = with_spec_of(param, value)


register_optimizer_step_post_hook(_distribute_state)  # for good, since an optimizer's own `step` may enter the context
