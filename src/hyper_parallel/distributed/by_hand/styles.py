"""Plans of styles, and the one style that torch lacks."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, parallel

from hyper_parallel.core.nested import arguments_of, tensors_in, with_arguments, with_first_tensor
from hyper_parallel.core.torch_private import OwnStyle
from hyper_parallel.core.wrap import Forward, Order, wrap
from hyper_parallel.distributed.context_parallel.ulysses import repeated_to_divide, trade
from hyper_parallel.errors import ConfigError


def parallelize_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: parallel.ParallelStyle | Mapping[str, parallel.ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> nn.Module:
    """torch's, in which a `*` of a plan's key stays between two dots. If a key matches nothing so, it may span them."""
    apply = partial(parallel.parallelize_module, module, device_mesh, src_data_rank=src_data_rank)
    if not isinstance(parallelize_plan, Mapping):
        return apply(parallelize_plan)
    names = [name for name, _ in module.named_modules()]
    for glob, style in parallelize_plan.items():
        found = [name for name in names if fnmatchcase(name, glob)]
        is_for_torch = not found or any(name.count(".") == glob.count(".") for name in found)
        apply(dict.fromkeys([glob] if is_for_torch else found, style))
    return module


class ContextParallel(OwnStyle):
    """Ulysses, for a module that takes a query, a key and a value, and returns attention's output laid out like them.

    Each rank passes an equal run of the tokens, in the order of the ranks. The module gets all tokens of some heads, so
    a mask is for the whole row.

    Args:
        seq_dim: The dimension of the tokens.
        head_dim: The dimension of the heads.
        ulysses_degree: Only the mesh's size.
        qkv_indices: Where the three are among the positional arguments.
        qkv_kwarg_names: Their names, if they are passed by keyword.
    """

    def __init__(
        self,
        seq_dim: int = 1,
        head_dim: int = 2,
        ulysses_degree: int | None = None,
        qkv_indices: Sequence[int] = (0, 1, 2),
        qkv_kwarg_names: Sequence[str] = (),
    ) -> None:
        self.seq_dim, self.head_dim, self.ulysses_degree = seq_dim, head_dim, ulysses_degree
        self.qkv_indices, self.qkv_kwarg_names = tuple(qkv_indices), tuple(qkv_kwarg_names)

    def apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if device_mesh.ndim != 1:
            raise ConfigError(f'ContextParallel got a mesh of shape {device_mesh.shape}. Pass one axis, as mesh["cp"].')
        if self.ulysses_degree not in (None, device_mesh.size()):
            raise ConfigError(
                f"ulysses_degree={self.ulysses_degree} on {device_mesh.size()} ranks needs a ring, which must know "
                "the module's mask. Leave it out, or use parallelize with cp_mode=ring on a transformers model."
            )
        wrap(module, partial(self._on_own_heads, device_mesh.get_group()), Order.PARALLEL)
        return module

    def _on_own_heads(self, group: ProcessGroup, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(args, kwargs)
        found = {place: given[place] for place in (*self.qkv_indices, *self.qkv_kwarg_names) if place in given}
        query = self._checked_query(list(found.values()), group.size())
        tokens, heads = self.seq_dim % query.ndim, self.head_dim % query.ndim
        traded = {at: trade(repeated_to_divide(each, heads, group), heads, tokens, group) for at, each in found.items()}
        new_args, new_kwargs = with_arguments(traded, args, kwargs)
        output = forward(*new_args, **new_kwargs)
        if (shape := tensors_in(output)[0].shape)[tokens : tokens + 1] != (query.size(tokens) * group.size(),):
            raise ConfigError(
                f"ContextParallel needs attention's output laid out like its query, with the tokens at seq_dim="
                f"{self.seq_dim}, and got the shape {tuple(shape)}. Transpose it outside that module."
            )
        return with_first_tensor(partial(trade, split_dim=tokens, joined_dim=heads, group=group), output)

    def _checked_query(self, found: list[Any], ranks: int) -> Tensor:
        if len(found) != 3 or not all(isinstance(each, Tensor) and not isinstance(each, DTensor) for each in found):
            raise ConfigError(
                f"ContextParallel needs a query, a key and a value as plain tensors, and found "
                f"{[type(each).__name__ for each in found]}. Set qkv_indices or qkv_kwarg_names to where they are."
            )
        if (heads := found[0].size(self.head_dim)) % ranks:
            raise ConfigError(f"{ranks} ranks do not divide the query's {heads} heads, at head_dim={self.head_dim}.")
        return found[0]
