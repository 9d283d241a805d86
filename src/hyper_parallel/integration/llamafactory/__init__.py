"""What LlamaFactory imports when a run sets `use_hyper_parallel: true`."""

from hyper_parallel.core.fully_shard.api import HSDPModule, hsdp_sync_stream
from hyper_parallel.core.optimizer.clip import clip_grad_norm_
from hyper_parallel.integration.checkpoints import load_model as load_hsdp_model
from hyper_parallel.integration.checkpoints import load_optimizer_and_scheduler as load_hsdp_optimizer_and_scheduler
from hyper_parallel.integration.llamafactory.arguments import HyperParallelArguments
from hyper_parallel.integration.llamafactory.prepare import fsdp2_prepare_model
from hyper_parallel.integration.llamafactory.saving import export_to_hf_format, save_hsdp_checkpoint
from hyper_parallel.integration.llamafactory.trainer import HyperParallelTrainer
from hyper_parallel.integration.optimizers import step_on_shards as wrap_optimizer_with_skip_dtensor_dispatch

__all__ = [
    "HSDPModule",
    "HyperParallelArguments",
    "HyperParallelTrainer",
    "clip_grad_norm_",
    "export_to_hf_format",
    "fsdp2_prepare_model",
    "hsdp_sync_stream",
    "load_hsdp_model",
    "load_hsdp_optimizer_and_scheduler",
    "save_hsdp_checkpoint",
    "wrap_optimizer_with_skip_dtensor_dispatch",
]
