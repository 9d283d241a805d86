"""Telling weights from activations among the tensors that autograd saves."""

from torch import Tensor, nn

from hyper_parallel.core.activation_memory.saved import has_plain_storage
from hyper_parallel.core.torch_private import local_of, parameter_slots, view_base


class ModuleWeights:
    """A module's parameters and buffers in any form: views, gathered copies, and autocast's casts."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [slots for each in module.modules() if (slots := parameter_slots(each))]
        self._buffers = list(module.buffers())

    def __contains__(self, tensor: Tensor) -> bool:
        base = view_base(tensor)
        if isinstance(base, nn.Parameter) or _is_cast_parameter(base):
            return True
        # What a compiled region saves has no base. The slots are read anew, as a unit inside gathers when it runs.
        params = (local_of(param) for slots in self._slots for param in slots.values() if param is not None)
        storage = tensor.untyped_storage()
        return any(has_plain_storage(own) and own.untyped_storage() is storage for own in (*params, *self._buffers))


def _is_cast_parameter(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)
