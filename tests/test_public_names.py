"""Names that programs import."""

from importlib import import_module

import pytest
import torch.distributed.tensor

import hyper_parallel

PATHS = {
    "platform": "get_platform",
    "config": "load_config RunConfig Strategy MemoryConfig refuse_unbuilt refuse_unbuilt_sections",
    "core.dtensor.dtensor": "DTensor distribute_tensor",
    "core.dtensor.placement_types": "Shard Replicate Partial",
    "core.fully_shard.api": "fully_shard HSDPModule",
    "core.fully_shard.utils": "MixedPrecisionPolicy OffloadPolicy CPUOffloadPolicy",
    "core.fully_shard.hsdp_utils": "OptimizerLevel ShardedState FSDPSchedulerState ParamModuleInfo",
    "core.activation_memory": "CheckpointPolicy swap_wrapper checkpoint_wrapper SwapManager",
    "distributed.attention_swap": "apply_attention_swap attention_swap_policy validate_attention_swap",
    "codegen.planner_overlay": "CodegenShardingPlanner use_codegen_planner_overlay",
    "distributed": "ShardingPlanner",
    "distributed.recipe_spec": "ModuleShardingSpec NamedPlacement",
    "distributed.tensor_parallel.param_role": "ParamRole",
    "integration.llamafactory": "HyperParallelArguments HyperParallelTrainer HSDPModule fsdp2_prepare_model "
    "hsdp_sync_stream clip_grad_norm_ wrap_optimizer_with_skip_dtensor_dispatch save_hsdp_checkpoint load_hsdp_model "
    "load_hsdp_optimizer_and_scheduler export_to_hf_format",
    "integration.llamafactory.context_parallel": "cp_prepare_model get_cp_rank get_dp_rank shard_inputs_for_cp",
    "integration.llamafactory.expert_parallel": "ep_prepare_model",
    "integration.llamafactory.utils": "fsdp2_prepare_model fsdp2_load_full_state_dict fsdp2_prepare_auto_wrap_policy "
    "get_parameters_from_modules",
    "integration.transformers": "Trainer",
}


@pytest.mark.parametrize("path", PATHS)
def test_hyperparallel_paths_hold_the_same_objects(path):
    for name in PATHS[path].split():
        found = getattr(import_module(f"hyper_parallel.{path}"), name)
        assert found is getattr(hyper_parallel, name, found)


def test_every_lazy_export_resolves():
    renamed = {name for name in hyper_parallel.__all__ if getattr(hyper_parallel, name).__name__ != name}
    assert renamed == {"FSDPModule"}
    assert hyper_parallel.DTensor is torch.distributed.tensor.DTensor
