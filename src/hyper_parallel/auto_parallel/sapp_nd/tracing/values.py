"""A recorder for code that reads its inputs on the host, as a tower reads the sizes of its images."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyper_parallel.auto_parallel.sapp_nd.tracing.recorder import Recorder
from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.core.torch_private import written_arguments

_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_MOST_VALUES = 2**22  # of a result that is larger than its operands, such as a mask over all pairs of patches


class ValueRecorder(Recorder):
    """A meta tensor that comes from the host, and from no weight, has a twin there with its values."""

    def __init__(self) -> None:
        super().__init__(length=0)
        self._twins: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs, name = tensors_in((args, kwargs)), operator.overloadpacket.__name__
        changed = [each for each in tensors_in(written_arguments(operator, args, kwargs)) if each.is_meta]
        if not all(map(self._is_known, inputs)) or torch.Tag.nondeterministic_seeded in operator.tags:
            for tensor in changed:
                self._twins.pop(tensor.untyped_storage(), None)
            if name == "index":
                args = args[0], [each for index in args[1] for each in self._as_numbers(index)]
            return super().run(operator, args, kwargs)

        def on_host() -> Any:
            own_args, own_kwargs = map_tensors(self._twin, (args, kwargs))
            return operator(*own_args, **own_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

        is_meta = any(each.is_meta for each in inputs)
        if is_meta and kwargs.get("device") == torch.device("cpu"):
            return on_host()
        if is_meta and _NEEDS_VALUES.intersection(operator.tags):
            values = on_host()
            output = map_tensors(lambda each: torch.empty_like(each, device="meta"), values)
            if outputs := tensors_in(output):
                self._note(name, [each for each in inputs if each.is_meta], outputs, is_new=True)
            self._remember(output, values)
            return output
        output = super().run(operator, args, kwargs)
        unknown = [each for each in tensors_in(output) if not self._is_known(each)]
        most = max([_MOST_VALUES, *map(Tensor.numel, inputs)])
        if changed:
            on_host()
        elif unknown and all(each.numel() <= most for each in unknown) and not self.tape.is_in_backward:
            self._remember(output, on_host())
        return output

    def _is_known(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._twins

    def _twin(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        storage, twin = self._twins[tensor.untyped_storage()], torch.empty(0, dtype=tensor.dtype, device="cpu")
        return twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _remember(self, output: Any, values: Any) -> None:
        for tensor, value in zip(tensors_in(output), tensors_in(values), strict=True):
            self._twins[tensor.untyped_storage()] = torch.UntypedStorage(tensor.untyped_storage().nbytes())
            self._twin(tensor).copy_(value)

    def _as_numbers(self, index: Tensor | None) -> Sequence[Tensor | None]:
        """A mask's values decide the shape of what it selects."""
        if index is None or index.dtype != torch.bool or not self._is_known(index):
            return [index]
        return [each.to("meta") for each in self._twin(index).nonzero(as_tuple=True)]


class ListsFromHost(TorchFunctionMode):
    """`torch.tensor(..., device="meta")` would drop its values before any operator sees them."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)
