"""From LlamaFactory's arguments to a parallel model."""

from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.config import MemoryConfig, Strategy
from hyper_parallel.core.fully_shard.api import HSDPModule
from hyper_parallel.core.torch_private import without_compile
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.distributed.planning.planner import ShardingPlanner
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.checkpoints import name_parameters
from hyper_parallel.integration.fsdp_plugin import precision_of
from hyper_parallel.integration.llamafactory.activations import install_activation_mode
from hyper_parallel.integration.llamafactory.arguments import DTYPES, HyperParallelArguments
from hyper_parallel.integration.llamafactory.best_model import read_our_checkpoints_as_fsdp
from hyper_parallel.integration.prepare import choose_layout, mark_compiled_as_sharded, prepare_model
from hyper_parallel.integration.step_forward import StepForward
from hyper_parallel.integration.whole_state import share_ties_and_buffers
from hyper_parallel.platform import get_platform

Model = TypeVar("Model", bound=nn.Module)

_plans: WeakKeyDictionary[nn.Module, tuple[Strategy, Plan]] = WeakKeyDictionary()


def fsdp2_prepare_model(accelerator: Any, model: Model, hp_args: HyperParallelArguments) -> Model:
    """What Accelerate's function of this name does, on our engine and in place. A second call changes nothing."""
    inner = without_compile(model)
    if not isinstance(inner, HSDPModule):
        if hp_args.tp_size > 1:
            raise ConfigError(
                f"tp_size={hp_args.tp_size} needs the same batch on several ranks, which this version of "
                "LlamaFactory's trainer arranges only for cp. Use hyper_parallel_cp_size, or LlamaFactory 0.9.5."
            )
        apply_arguments(inner, accelerator, hp_args, _strategy(hp_args))
        if hp_args.cp_size > 1:
            StepForward(inner, "logits" if hp_args.reads_logits else "loss").install()
    mark_compiled_as_sharded(model)
    read_our_checkpoints_as_fsdp()
    return model


def plan_ahead(model: Model, accelerator: Any, hp_args: HyperParallelArguments) -> Model:
    """Plan the split, or refuse the model. `fsdp2_prepare_model`, which always follows, applies all of one plan."""
    inner, strategy = without_compile(model), _strategy(hp_args)
    if not isinstance(inner, HSDPModule) and isinstance(_layout(inner, accelerator, hp_args, strategy), Strategy):
        share_ties_and_buffers(inner)  # the planner runs the model, and some ranks may not have loaded it
        _plans[inner] = strategy, ShardingPlanner(strategy, get_platform().get_world_size()).plan(inner)
    return model


def apply_arguments(
    model: nn.Module,
    accelerator: Any,
    hp_args: HyperParallelArguments,
    strategy: Strategy,
    memory: MemoryConfig | None = None,
    compile: bool = False,
) -> None:
    with_same_experts = get_platform().get_world_size() // (strategy.tp * strategy.ep)
    blocks = prepare_model(
        model,
        accelerator,
        _layout(model, accelerator, hp_args, strategy),
        precision_of(accelerator, DTYPES.get(hp_args.param_dtype or ""), DTYPES.get(hp_args.reduce_dtype or "")),
        reshard_after_forward=hp_args.reshard_after_forward,
        expert_shards=hp_args.efsdp_size or with_same_experts if strategy.ep > 1 else None,
        memory=memory,
        compile=compile,
    )
    install_activation_mode(model, blocks, hp_args)
    name_parameters(model)


def _strategy(hp_args: HyperParallelArguments) -> Strategy:
    return hp_args.strategy(get_platform().get_world_size())


def _layout(
    model: nn.Module, accelerator: Any, hp_args: HyperParallelArguments, strategy: Strategy
) -> Strategy | Plan | DeviceMesh:
    device_type = get_platform().device_type if hp_args.device_type == "auto" else hp_args.device_type
    if device_type not in ("cpu", get_platform().device_type):
        raise ConfigError(f"device_type={device_type}, but this machine has no such device. Use auto.")
    if model in _plans and _plans[model][0] == strategy:
        return _plans[model][1]
    return choose_layout(model, accelerator, strategy, device_type)
