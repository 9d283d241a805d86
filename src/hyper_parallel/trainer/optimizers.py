"""Which optimizer updates which parameter, and at what learning rate."""

import math
from collections import defaultdict

import torch
from torch import nn

from hyper_parallel.config import OptimizerConfig, RunConfig
from hyper_parallel.core.fully_shard.api import HSDPModule
from hyper_parallel.core.optimizer.adamw_8bit import AdamW8bit, check_kernels_run
from hyper_parallel.core.optimizer.base import Optimizer
from hyper_parallel.core.optimizer.elementwise import SGD, AdamW
from hyper_parallel.core.optimizer.muon import Muon
from hyper_parallel.distributed import plan_of
from hyper_parallel.models.structure import embedding_tables, hidden_matrices, norms_and_biases
from hyper_parallel.platform import get_platform


def check_optimizer(config: RunConfig) -> None:
    """Refuses one that cannot run on this rank."""
    if config.optimizer.name == "adamw_8bit":
        check_kernels_run(torch.device("cpu") if config.memory.offload == "all" else get_platform().device)


def build_optimizers(model: nn.Module, settings: OptimizerConfig) -> list[Optimizer]:
    """Together they cover each trainable parameter once. Muon leaves all but the blocks' matrices to AdamW."""
    # With `all`, the weights are on the host, and the state is made beside them.
    offload = isinstance(model, HSDPModule) and plan_of(model).memory.offload == "optimizer"
    undecayed = norms_and_biases(model)
    orthogonalised = hidden_matrices(model) if settings.name == "muon" else set()
    groups: defaultdict[tuple[bool, float, float], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, param in model.named_parameters():
        if param.requires_grad:
            decay, factor = 0.0 if name in undecayed else settings.weight_decay, 1.0
            if settings.tower_lr is not None and plan_of(model).anatomy.is_for_media(name):
                factor = settings.tower_lr / settings.lr
            groups[name in orthogonalised, decay, factor][name] = param

    def build(params: dict[str, nn.Parameter], is_muon: bool, decay: float) -> Optimizer:
        if is_muon:
            return Muon(params, decay, offload=offload)
        if settings.name == "sgd":
            return SGD(params, decay)
        if settings.name == "adamw_8bit":
            return AdamW8bit(params, decay, settings.betas, settings.eps, offload, embedding_tables(model))
        return AdamW(params, decay, settings.betas, settings.eps, offload)

    optimizers = []
    for (is_muon, decay, factor), params in groups.items():
        optimizers.append(build(params, is_muon, decay))
        optimizers[-1].lr_factor = factor
    return optimizers


def learning_rate(settings: OptimizerConfig, steps_done: int, total_steps: int) -> float:
    """As in transformers' schedules, a warmup starts at 0, and a decay would reach its end one step after the last."""
    ratio = settings.warmup_ratio
    warmup = settings.warmup_steps if ratio is None else math.ceil(round(ratio * total_steps, 6))
    if steps_done < warmup:
        return settings.lr * steps_done / warmup
    decay_start = warmup
    if settings.schedule == "wsd":
        decay_start = max(warmup, total_steps - round(settings.decay_ratio * total_steps))
    if settings.schedule == "constant" or steps_done < decay_start:
        return settings.lr
    progress = (steps_done - decay_start) / (total_steps - decay_start)
    left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)
