"""Settings of the stock Trainer that cannot be honoured on a parallel model."""

import re
from typing import Any

from hyper_parallel.config import MemoryConfig, Strategy
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.fsdp_plugin import plugin_of
from hyper_parallel.platform import get_platform

_NEEDS_WHOLE_TENSORS = re.compile("adafactor|apollo|bit|bnb|galore|lomo|muon|paged|stable")


def refuse_unsupported(args: Any, accelerator: Any, strategy: Strategy, memory: MemoryConfig) -> None:
    plugin, platform = plugin_of(accelerator), get_platform()
    axes = getattr(accelerator, "parallelism_config", None)
    refusals = {
        f"{strategy.setting('pp')} needs a whole step at once, but the Trainer runs one micro-batch at a time. "
        "Use tp, cp or ep here, or the command `hyper-parallel train`.": strategy.pp > 1,
        "deepspeed would shard the model a second time. Leave it out, and set the strategy's zero to its stage.": (
            getattr(accelerator.state, "deepspeed_plugin", None) is not None
        ),
        "The FSDP config is for version 1. Set fsdp_version: 2, or leave FSDP out.": (
            plugin is not None and plugin.fsdp_version != 2
        ),
        "Accelerate's parallelism_config splits tensors or tokens. Ask for tp and cp in the strategy instead.": (
            axes is not None and axes.non_data_parallel_size > 1
        ),
        f"This one process sees {args.n_gpu} GPUs. Start it with torchrun, which gives each its own.": args.n_gpu > 1,
        f"{platform.get_world_size()} ranks were started, but Accelerate has joined {accelerator.num_processes}. "
        "On CPU ranks, set use_cpu and ddp_backend=gloo.": accelerator.num_processes != platform.get_world_size(),
        f"optim={args.optim.value} cannot step or be saved on shards. Use adamw_torch or adamw_torch_fused.": bool(
            _NEEDS_WHOLE_TENSORS.search(args.optim.value)
        ),
        "memory.offload=optimizer needs our own optimizers. Use memory.offload=all.": memory.offload == "optimizer",
        "mixed_precision=fp8 is not supported. Use bf16.": accelerator.mixed_precision == "fp8",
        "save_on_each_node is not supported: checkpoints need a folder that all nodes share.": args.save_on_each_node,
        "auto_find_batch_size would retry on one rank alone. Set a batch size that fits.": args.auto_find_batch_size,
        "neftune_noise_alpha scales its noise by a row's length, of which cp shows it a part. Leave one out.": (
            args.neftune_noise_alpha is not None and strategy.cp > 1
        ),
        "train_sampling_strategy=batch_rebalance gives every rank other rows. Use another, or tp=1 and cp=1.": (
            getattr(args, "train_sampling_strategy", None) == "batch_rebalance" and strategy.tp * strategy.cp > 1
        ),
    }
    if messages := [message for message, applies in refusals.items() if applies]:
        raise ConfigError("\n".join(messages))
