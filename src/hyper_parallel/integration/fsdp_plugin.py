"""What an Accelerate FSDP2 config asks for."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from transformers import PreTrainedModel

from hyper_parallel.core.fully_shard.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.structure import stock_model
from hyper_parallel.models.transformers_private import block_class_names

_WRAPPED = "_checkpoint_wrapped_module"
_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def plugin_of(accelerator: Any) -> Any:
    return getattr(accelerator.state, "fsdp_plugin", None)


def mesh_of(accelerator: Any) -> DeviceMesh | None:
    """The accelerator's own mesh, narrowed to the axes that FSDP works on."""
    mesh = getattr(accelerator, "torch_device_mesh", None)
    return None if mesh is None else mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]


def precision_of(
    accelerator: Any, param_dtype: torch.dtype | None = None, reduce_dtype: torch.dtype | None = None
) -> MixedPrecisionPolicy:
    """The plugin's policy, or without one what autocast gives the stock Trainer. Types that are given win."""
    if theirs := getattr(plugin_of(accelerator), "mixed_precision_policy", None):
        policy = MixedPrecisionPolicy(
            theirs.param_dtype, theirs.reduce_dtype, theirs.output_dtype, theirs.cast_forward_inputs
        )
    elif half := _HALF_TYPES.get(accelerator.mixed_precision):
        policy = MixedPrecisionPolicy(half, torch.float32, output_dtype=torch.float32)
    else:
        policy = MixedPrecisionPolicy()
    if param_dtype and policy.output_dtype and policy.output_dtype == policy.param_dtype:
        policy.output_dtype = param_dtype  # or the type that it replaces would still round each unit's results
    policy.param_dtype, policy.reduce_dtype = param_dtype or policy.param_dtype, reduce_dtype or policy.reduce_dtype
    if policy.param_dtype is torch.float16 and getattr(accelerator, "scaler", None) is None:
        warnings.warn("fp16 without a loss scaler loses small gradients. Set fp16: true, or use bf16.", stacklevel=2)
    return policy


def offload_policy_of(plugin: Any) -> OffloadPolicy | None:
    choice = getattr(plugin, "cpu_offload", None)
    if isinstance(choice, CPUOffloadPolicy | fsdp.CPUOffloadPolicy):
        return CPUOffloadPolicy(choice.pin_memory)
    return CPUOffloadPolicy() if choice is True else None


def fsdp2_prepare_auto_wrap_policy(fsdp2_plugin: Any, model: nn.Module) -> Callable[[nn.Module], bool] | None:
    """A function that says whether a module is a sharding unit, or `None` if the plugin wraps only the root."""
    kind = fsdp2_plugin.auto_wrap_policy
    kind = kind.func if isinstance(kind, partial) else kind
    if kind is None:
        return None
    if kind is size_based_auto_wrap_policy:
        return lambda module: sum(param.numel() for param in module.parameters()) > fsdp2_plugin.min_num_params
    if kind is not transformer_auto_wrap_policy:
        raise ConfigError(f"auto_wrap_policy={kind!r} is not supported. Wrap by transformer class or by size.")
    names, present = fsdp2_plugin.transformer_cls_names_to_wrap, _class_names(model)
    if unknown := [name for name in names or () if name not in present]:
        raise ConfigError(
            f"Could not find the transformer layer class {unknown[0]} in the model. "
            f"Set transformer_cls_names_to_wrap to some of {', '.join(sorted(present))}."
        )
    wanted = set(block_class_names(model) if names is None else names)
    return lambda module: any(base.__name__ in wanted for base in type(module).__mro__)


def get_parameters_from_modules(
    modules: Iterable[nn.Module] | str | None, model: nn.Module, device: torch.device | str | None
) -> set[nn.Parameter]:
    """The parameters of `modules`, once those are on `device`. Text is a pattern that must match a whole name."""
    if isinstance(modules, str):
        try:
            pattern = re.compile(modules)
        except re.error as error:
            raise ConfigError(f"ignored_modules={modules!r} is not a regular expression: {error}.") from None
        modules = [
            module for name, module in model.named_modules() if pattern.fullmatch(name.replace(f".{_WRAPPED}", ""))
        ]
    moved = [module if device is None else module.to(device) for module in modules or ()]
    return {param for module in moved for param in module.parameters()}


def units_of(plugin: Any, model: nn.Module) -> tuple[str, ...]:
    """The names of the modules that the plugin wraps, children first and without the root."""
    fsdp2_prepare_auto_wrap_policy(plugin, model)  # before Accelerate looks, whose error lists no classes
    plugin.set_auto_wrap_policy(model)
    is_unit = fsdp2_prepare_auto_wrap_policy(plugin, model)
    if is_unit is None:
        return ()
    # Ranks may call a tower unequally often, so it stays with the root unless the user has asked for its class.
    asked = set(plugin.transformer_cls_names_to_wrap or ())
    in_towers = set() if asked and asked != block_class_names(model) & _class_names(model) else _towers(model)
    names = {module: name for name, module in model.named_modules() if name}
    units = []
    for module, name in names.items():
        if type(module).forward is nn.Module.forward or module in in_towers or not is_unit(module):
            continue
        # Outside Accelerate's checkpointing, so that a recomputation finds the weights that backward has gathered.
        units.append(name.partition(f".{_WRAPPED}")[0] if name.endswith(_WRAPPED) else name)
    return tuple(sorted(dict.fromkeys(units), key=lambda name: -name.count(".")))


def is_checkpointed_by_accelerate(model: nn.Module) -> bool:
    return any(name.endswith(_WRAPPED) for name, _ in model.named_modules())


def is_transformers_model(model: nn.Module) -> bool:
    return any(isinstance(module, PreTrainedModel) for module in model.modules())


def _class_names(model: nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules()}


def _towers(model: nn.Module) -> set[nn.Module]:
    """All that a model for text and other media has beside its text model."""
    if not is_transformers_model(model):
        return set()
    stock = stock_model(model)
    text_config = stock.config.get_text_config(decoder=True)
    for module in stock.modules() if text_config is not stock.config and stock.config.sub_configs else ():
        if isinstance(module, PreTrainedModel) and module.config is text_config:
            return set(stock.modules()) - set(module.modules())
    return set()
