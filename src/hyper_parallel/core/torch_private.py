"""Every private name of torch that this package uses. A new torch release is checked against this file."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._library.effects import EffectType
from torch.autograd.graph import Node
from torch.distributed import ProcessGroup, distributed_c10d
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem, _get_registry
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import _fully_shard as fsdp2  # a script may have put ours in the public place
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.parallel import ParallelStyle
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy


class DTensorMaker:
    """Wraps local tensors as `DTensor`s. Unlike `from_local` it is cheap, and leaves host tensors on the host."""

    def __init__(self, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size) -> None:
        self._mesh, self._placements, self._shape = mesh, placements, shape
        self._specs: dict[torch.dtype, DTensorSpec] = {}

    def __call__(self, local: Tensor) -> DTensor:
        if local.dtype not in self._specs:
            meta = TensorMeta(self._shape, torch.empty(self._shape, device="meta").stride(), local.dtype)
            self._specs[local.dtype] = DTensorSpec(self._mesh, self._placements, meta)
        return DTensor.__new__(DTensor, local, self._specs[local.dtype], requires_grad=False)  # `__init__` adds nothing

    def could_have_made(self, tensor: DTensor) -> bool:
        return (tensor.device_mesh, tensor.placements, tensor.shape) == (self._mesh, self._placements, self._shape)


class OwnStyle(ParallelStyle):
    """One that `parallelize_module` takes."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.apply(module, device_mesh)

    def apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        raise NotImplementedError


def strided_shard(dim: int, earlier_parts: int) -> Placement:
    """A shard of each of the parts into which later axes of the mesh cut `dim`."""
    return _StridedShard(dim, split_factor=earlier_parts)


def joined_meshes(meshes: list[DeviceMesh]) -> DeviceMesh:
    return meshes[0] if len(meshes) == 1 else DeviceMesh._concatenate(meshes)


def flattened_mesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """The first call for several axes makes a process group, and so needs all ranks."""
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))


def is_one_family(mesh: DeviceMesh, other: DeviceMesh) -> bool:
    """Whether they are named parts of one mesh, and so can be joined."""
    return bool(mesh.mesh_dim_names and other.mesh_dim_names) and mesh._flatten_rank_map == other._flatten_rank_map


def is_under_ddp(module: nn.Module) -> bool:
    """Whether torch's `replicate()` has been applied to it."""
    return "replicate" in (_get_registry(module) or ())


def mark_as_sharded(module: nn.Module) -> None:
    """So that torch's `replicate()` of a parent leaves its parameters alone."""
    vars(module).setdefault(REGISTRY_KEY, {})["fully_shard"] = RegistryItem()


def own_mesh_of(result: Any) -> tuple[Any, DeviceMesh, Any] | None:
    """The placement, mesh and `dp_mesh_dims` of a `ShardPlacementResult`, if `result` is one."""
    if (info := getattr(result, "mesh_info", None)) is None:
        return None
    dims = getattr(info, "dp_mesh_dims", None)
    return result.placement, info.mesh if dims is None else info.spmd_mesh, dims


def local_of(tensor: Tensor) -> Tensor:
    """What this rank holds of `tensor`, outside autograd. It is the same object on every call."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_local(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


def with_spec_of(dtensor: Any, local: Tensor) -> Tensor:
    """`local` as the shard of a tensor that is placed like `dtensor`."""
    whole = dtensor._spec.tensor_meta
    return DTensor.from_local(local, dtensor.device_mesh, dtensor.placements, shape=whole.shape, stride=whole.stride)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Writing here skips the checks and hooks of `setattr`."""
    return module._parameters


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor shares this one's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # `tensor` and `storage`


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def post_accumulate_hooks(param: Tensor) -> list[Callable[[Tensor], None]]:
    return list((param._post_accumulate_grad_hooks or {}).values())


def share_post_accumulate_hooks(source: Tensor, target: Tensor) -> None:
    """Their handles then remove them from both."""
    if source._post_accumulate_grad_hooks and target.requires_grad:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def method_wrapped_by_fsdp(value: object) -> Callable[..., Any] | None:
    """The method inside `value`, if that is what torch's `register_fsdp_forward_method` puts on a module."""
    code = getattr(value.__func__, "__code__", None) if isinstance(value, MethodType) else None
    is_wrapper = code is not None and code in fsdp2.register_fsdp_forward_method.__code__.co_consts
    return value.__wrapped__ if is_wrapper else None  # type: ignore[attr-defined]


def end_pipeline_steps_with(module: nn.Module, end_step: Callable[[], None]) -> None:
    """torch's pipeline stages end a step by running the last callback of an `FSDPModule`'s state."""
    state = SimpleNamespace(_state_ctx=SimpleNamespace(all_states=()), _root_post_backward_final_callback=end_step)
    vars(module).setdefault(STATE_KEY, {})[fsdp2.fully_shard.__wrapped__] = state  # type: ignore[attr-defined]


def backward_id() -> int | None:
    """The running backward pass, if any. A pass nested in another has the larger number."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Autograd numbers its nodes as they are made, and runs them from the highest down."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def set_timeout(group: ProcessGroup, seconds: float) -> None:
    """For gloo and NCCL. `group.set_timeout` would raise for a backend that cannot change its own."""
    backends = dict(each.split(":") for each in torch.distributed.get_backend_config(group).split(","))
    for device in group._device_types:
        if backends.get(device.type) in ("gloo", "nccl"):
            group._get_backend(device).set_timeout(timedelta(seconds=seconds))


def fused_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Flash attention's output and log-sum-exp."""
    if query.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, scale=scale
        )
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[:2]


def fused_attention_backward(
    operands: Sequence[Tensor], is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`operands` are the output's gradient, the query, key, value, output and log-sum-exp."""
    if operands[0].is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, 0.0, is_causal, scale=scale
        )
    # What its forward returns when rows are dense and nothing is dropped.
    lengths = None, None, operands[1].size(2), operands[2].size(2)
    random_state = (operands[0].new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return torch.ops.aten._scaled_dot_product_flash_attention_backward(
        *operands, *lengths, 0.0, is_causal, *random_state, scale=scale
    )


def varlen_attention(
    operands: Sequence[Tensor],
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel behind `varlen_attn`, which has no dropout. Gives the output, log-sum-exp and random state."""
    return torch.ops.aten._flash_attention_forward(
        *operands, bounds, key_bounds, longest, longest, dropout, True, False, scale=scale, **_flash_window(window)
    )[:3]


def varlen_attention_backward(
    operands: Sequence[Tensor],
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    dropout: float,
    random_state: Tensor,
) -> Sequence[Tensor]:
    lengths, unused = (bounds, key_bounds, longest, longest), random_state.new_empty(0)
    return torch.ops.aten._flash_attention_backward(
        *operands, *lengths, dropout, True, random_state, unused, scale=scale, **_flash_window(window)
    )


def _flash_window(window: int | None) -> dict[str, int]:
    return {"window_size_left": -1 if window is None else window - 1, "window_size_right": 0}


def scaled_product(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=dtype)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which torch itself gives to oneDNN only in narrower types than fp32."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def concatenate_chunks(tensors: list[Tensor], by_rank: Tensor) -> None:
    """`by_rank[r]` gets chunk r of each tensor, padded and cast. On CUDA it is one kernel."""
    torch._chunk_cat(tensors, 0, len(by_rank), out=by_rank)


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_add_(list(targets), list(sources))


def add_to_each(targets: Sequence[Tensor], number: float) -> None:
    torch._foreach_add_(list(targets), number)


def scale_each(targets: Sequence[Tensor], factor: Tensor) -> None:
    if targets:
        torch._foreach_mul_(list(targets), factor)


def norm_each(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order, dtype=dtype)


def version_of(tensor: Tensor) -> int:
    """Autograd's count of the changes made in place to `tensor` and its views."""
    return tensor._version


class OperatorMode(TorchDispatchMode):
    """While it is entered, `run` is called in place of each operator, below autograd."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `operator` changes in place."""
    if operator.namespace == "c10d":  # collectives declare it only in their names
        return list(args) if operator._opname.endswith("_") else []
    if not operator._schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.is_write
    ]


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()` or a compiled `forward`."""
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def prefer_oldest_compiled_graphs() -> None:
    """The same inputs then always run the same graph, whatever has been compiled since."""
    eval_frame: Any = torch._C._dynamo.eval_frame
    eval_frame._set_lru_cache(False)


def mark_variable(tensor: Tensor, dims: list[int]) -> None:
    """Compile for any size of these dimensions, unless the code depends on it."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def tracing_settings(graphs_per_function: int) -> AbstractContextManager[None]:
    """By default torch ignores a hook that is added to a module after its graph was traced, and a mark of
    `mark_variable` on a tensor that it has reached through a module."""
    return torch._dynamo.config.patch(
        recompile_limit=graphs_per_function,
        skip_nnmodule_hook_guards=False,
        force_nn_module_property_static_shapes=False,
    )


def keep_in_order(*operators: Any) -> None:
    """The compiler then never moves, repeats or drops a call of these custom operators."""
    for operator in operators:
        operator.register_effect(EffectType.ORDERED)


def ordered_operator_of(node: fx.Node) -> object:
    """The one that `node` calls, if it is kept in order. Its arguments then follow a token and that operator."""
    return node.args[1] if node.target is torch.ops.higher_order.with_effects else None


@contextmanager
def above_autograd() -> Iterator[None]:
    """Inside an operator, where autograd and autocast are off, the block runs as ordinary code does."""
    included, excluded = _usual_dispatch_keys()
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set() | included, excluded):
        yield


@cache
def _usual_dispatch_keys() -> tuple[Any, Any]:
    """Those of a new thread."""
    with ThreadPoolExecutor(1) as thread:
        reads = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
        included, excluded = (thread.submit(read).result() for read in reads)
    return included, excluded


def group_named(name: str) -> ProcessGroup:
    return distributed_c10d._resolve_process_group(distributed_c10d.GroupName(name))


def compile_graph(
    backend: str,
    graph: fx.GraphModule,
    inputs: list[Tensor],
    is_recomputed: Callable[[Any], bool] | None,
    rewrite: Callable[[fx.Graph], None] | None = None,
) -> Callable[..., Any]:
    """The graph's backward computes again the results of the operators for which `is_recomputed` holds.

    `rewrite` changes the joint graph of forward and backward.
    """

    def mark(joint: fx.GraphModule, _inputs: object) -> fx.GraphModule:
        for node in joint.graph.nodes:
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            is_forward = node.meta.get("partitioner_tag") == "is_forward"
            if is_recomputed and is_operator and is_forward and is_recomputed(node.target):
                node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        if rewrite:
            rewrite(joint.graph)
            joint.recompile()
        return joint

    # The cache's key leaves the pass out, so it would return graphs that were never marked.
    marking = {"joint_custom_pass": mark, "enable_autograd_cache": False} if is_recomputed or rewrite else {}
    # Otherwise a backward that cannot be compiled fails only when it runs, too late to do without it.
    with torch._functorch.config.patch(marking | {"force_non_lazy_backward_lowering": True}):
        return torch._dynamo.lookup_backend(backend)(graph, inputs)


def is_compiler_failure(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def without_compile(model: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returns."""
    return dict(model.named_children()).get("_orig_mod", model)


def copy_without_hooks(module: nn.Module) -> nn.Module:
    """New modules that share the old ones' tensors and other attributes."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    own = {name: vars(module)[name].copy() for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")}
    inner = {name: None if each is None else copy_without_hooks(each) for name, each in module._modules.items()}
    vars(twin).update(vars(module) | vars(twin) | own, _modules=inner)
    return twin
