"""Making a model parallel as an accelerator's settings ask. Every integration comes through here."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel.config import MemoryConfig, Strategy
from hyper_parallel.core.communication.collectives import groups_of
from hyper_parallel.core.fully_shard.api import HSDPModule
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.core.hub_kernels import settle_hub_kernels
from hyper_parallel.distributed.apply import parallelize
from hyper_parallel.distributed.data_parallel import Sharding, agree_on_weights, shard_units
from hyper_parallel.distributed.kernels import choose_kernels
from hyper_parallel.distributed.mesh import resolve_degrees
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.fsdp_plugin import (
    get_parameters_from_modules,
    is_transformers_model,
    mesh_of,
    offload_policy_of,
    plugin_of,
    units_of,
)
from hyper_parallel.integration.whole_state import fsdp2_load_full_state_dict, leave_weights_to_first_rank
from hyper_parallel.models.building.lora import refuse_shared_adapters
from hyper_parallel.models.structure import find_blocks, fp32_parameters, stock_model
from hyper_parallel.platform import get_platform

_QUANTIZED_CLASSES = ("Params4bit", "Int8Params")  # of bitsandbytes, which need not be installed


def choose_layout(model: nn.Module, accelerator: Any, strategy: Strategy, device_type: str) -> Strategy | DeviceMesh:
    """`strategy`, or a mesh to shard over where `parallelize` cannot be used."""
    mesh, platform = mesh_of(accelerator), get_platform(device_type)
    if mesh is not None:
        obstacle = "Accelerate's parallelism_config has arranged the ranks"
    elif platform is not get_platform():
        obstacle = f"it is to run on {device_type}, although this machine has {get_platform().device_type}"
    elif not is_transformers_model(model):
        obstacle = "it is not a transformers model"
    else:
        return strategy
    if asked := [key for key, _ in strategy if not (key.startswith("dp_") or strategy.is_default(key))]:
        raise ConfigError(
            f"{type(model).__name__} can only be sharded, since {obstacle}. "
            f"Change that, or leave out {strategy.setting(asked[0])}."
        )
    if mesh is not None:
        return mesh
    platform.join_world()
    strategy = resolve_degrees(strategy, platform.get_world_size())
    axes = {"dp_replicate": strategy.dp_replicate} if strategy.dp_replicate > 1 else {}
    axes["dp_shard"] = int(strategy.dp_shard)
    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def prepare_model(
    model: nn.Module,
    accelerator: Any,
    layout: Strategy | Plan | DeviceMesh,
    mp_policy: MixedPrecisionPolicy,
    *,
    reshard_after_forward: bool | None = None,
    expert_shards: int | None = None,
    memory: MemoryConfig | None = None,
    compile: bool = False,
) -> tuple[str, ...]:
    """In place. Returns the names of the model's repeated blocks.

    Args:
        layout: With a mesh the model is only sharded, and may be any module.
        reshard_after_forward: Wins over the plugin's.
    """
    plugin, quantized = plugin_of(accelerator), _quantized_modules(model)
    strategy = layout.strategy if isinstance(layout, Plan) else layout
    if quantized and isinstance(strategy, Strategy) and strategy.tp > 1:
        raise ConfigError("Weights that bitsandbytes has quantized cannot be split. Use tp=1, or do not quantize.")
    if isinstance(layout, DeviceMesh) and (compile or memory not in (None, MemoryConfig())):
        raise ConfigError("This model can only be sharded, so it takes no memory settings and is not compiled here.")
    refuse_shared_adapters(model)
    blocks = tuple(find_blocks(model)) if is_transformers_model(model) else None
    units = None if plugin is None else units_of(plugin, model)

    # transformers loads a quantized model on every rank, whatever the plugin says.
    is_on_first_rank = getattr(plugin, "cpu_ram_efficient_loading", False) and not quantized
    if not is_on_first_rank and any(param.is_meta for param in model.parameters()):
        raise ConfigError("The model's weights are on the meta device. Load them, or set cpu_ram_efficient_loading.")
    state = leave_weights_to_first_rank(model) if is_on_first_rank else {}
    device = None if is_on_first_rank else accelerator.device
    ignored = get_parameters_from_modules(getattr(plugin, "ignored_modules", None), model, device)
    if isinstance(pattern := getattr(plugin, "ignored_modules", None), str) and not ignored:
        warnings.warn(f"ignored_modules={pattern!r} matches no whole name of a module with weights.", stacklevel=2)
    _warn_of_unaveraged(model, ignored)
    ignored |= get_parameters_from_modules(quantized, model, device)
    if accelerator.mixed_precision != "no" or mp_policy.param_dtype in (torch.bfloat16, torch.float16):
        _make_masters(model, ignored)

    if reshard_after_forward is None:
        reshard_after_forward = getattr(plugin, "reshard_after_forward", None)
    sharding = Sharding(units, frozenset(ignored), reshard_after_forward, offload_policy_of(plugin), expert_shards)
    if isinstance(layout, DeviceMesh):
        settle_hub_kernels(model)
        agree_on_weights(model, groups_of(layout))
        choose_kernels(model, mp_policy.param_dtype, layout)
        uncast = set() if blocks is None else fp32_parameters(model)
        shard_units(model, blocks or (), sharding, mp_policy, mesh=layout, uncast_params=uncast)
    else:
        parallelize(model, layout, memory=memory, mp_policy=mp_policy, compile=compile, sharding=sharding)
    if is_on_first_rank:
        is_offloaded = sharding.offload_policy is not None or (memory is not None and memory.offload == "all")
        fsdp2_load_full_state_dict(accelerator, model, state, is_offloaded)
    return blocks or units or ()


def with_whole_head(strategy: Strategy, model: nn.Module) -> Strategy:
    """For a loss that reads the head's weight, and would take a rank's part of the vocabulary for all of it."""
    head = stock_model(model).get_output_embeddings() if strategy.tp > 1 else None
    if head is None:
        return strategy
    name = next(name for name, module in model.named_modules() if module is head)
    whole = {name: {"params": {own: {"tp": "Replicate()"} for own, _ in head.named_parameters()}}}
    return strategy.model_copy(update={"plan_overrides": whole | strategy.plan_overrides})


def mark_compiled_as_sharded(model: nn.Module) -> None:
    """What `torch.compile` returns looks up attributes in its module, so the class is all that it lacks."""
    if not isinstance(model, HSDPModule):
        model.__class__ = type(type(model).__name__, (HSDPModule, type(model)), {})


def _quantized_modules(model: nn.Module) -> list[nn.Module]:
    """They stay whole, since they change their own parameters as they run."""
    return [
        module
        for module in model.modules()
        if any(type(param).__name__ in _QUANTIZED_CLASSES for param in module.parameters(recurse=False))
    ]


def _make_masters(model: nn.Module, ignored: Collection[nn.Parameter]) -> None:
    trainable = (param for param in model.parameters() if param.requires_grad and param not in ignored)
    narrow = [param for param in trainable if param.dtype in (torch.bfloat16, torch.float16)]
    for param in narrow:
        param.data = param.data.float()
    if narrow and get_platform().get_rank() == 0:
        warnings.warn(
            f"Under mixed precision, {len(narrow)} trainable parameters are upcast to fp32 masters, and saved so.",
            stacklevel=2,
        )


def _warn_of_unaveraged(model: nn.Module, ignored: Collection[nn.Parameter]) -> None:
    names = [name for name, param in model.named_parameters() if param in ignored and param.requires_grad]
    if names and get_platform().get_world_size() > 1 and get_platform().get_rank() == 0:
        warnings.warn(
            f"ignored_modules holds trainable parameters, such as {names[0]}. Their gradients are not averaged, so "
            "they will differ between ranks. Freeze them, or do not ignore them.",
            stacklevel=2,
        )
