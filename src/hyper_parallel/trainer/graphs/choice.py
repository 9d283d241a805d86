"""Whether a run's steps are replayed."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from hyper_parallel.config import RunConfig
from hyper_parallel.config.cuda_graphs import BIAS_COUNTS_TOKENS, graph_refusal
from hyper_parallel.core.optimizer.base import Optimizer
from hyper_parallel.distributed import plan_of
from hyper_parallel.distributed.step.fixed import why_not_fixed
from hyper_parallel.objectives import CrossEntropy, Objective
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.graphs.steps import GraphedSteps

_LEAST_STEPS = 100  # building a graph costs about six
_MOST_BLOCK_FLOPS = 5e11  # about a millisecond on an H100, which is less than the host takes to launch a block
_MOST_OF_MEMORY = 0.4  # a graph keeps its activations' memory, and evaluation needs its own


def check_cuda_graphs(config: RunConfig, objective: Objective) -> None:
    if config.train.cuda_graphs is True and (cause := _why_not(config, objective)):
        raise graph_refusal(cause)


def graphed_steps(
    config: RunConfig,
    objective: Objective,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    total_steps: int,
    peaks_gib: Sequence[float],
) -> GraphedSteps | None:
    """For a model that has been probed. `peaks_gib` are the estimate's."""
    asked, is_packed = config.train.cuda_graphs, bool(config.data.packing)
    if asked is False:
        return None
    cause = _why_not(config, objective) or why_not_fixed(model, is_packed)
    if cause and asked is True:
        raise graph_refusal(cause)
    if cause or (asked == "auto" and not _pays_safely(config, model, total_steps, peaks_gib)):
        return None
    return GraphedSteps(model, optimizers, config.train.clip_norm, config.data.seq_len, is_optional=asked == "auto")


def _why_not(config: RunConfig, objective: Objective) -> str | None:
    if (kind := get_platform().device_type) != "cuda":
        return f"it needs a CUDA card, and this run is on {kind}"
    if type(objective) is not CrossEntropy:
        return f"the shapes of {type(objective).__name__} follow each step's documents, and only sft's are fixed"
    if config.optimizer.router_bias_rate:
        return BIAS_COUNTS_TOKENS
    return None


def _pays_safely(config: RunConfig, model: nn.Module, total_steps: int, peaks_gib: Sequence[float]) -> bool:
    """Where the host is the limit, and neither NCCL nor code of the user's is in the graph's way."""
    plan, memory_gib = plan_of(model), torch.cuda.get_device_properties(get_platform().device).total_memory / 2**30
    weights = sum(math.prod(each.shape) for each in plan.parameters.values())
    block_flops = 6 * weights * config.train.micro_batch * config.data.seq_len / max(len(plan.blocks), 1)
    return (
        plan.world_size == 1
        and torch.version.hip is None
        and bool(config.data.packing)
        and config.train.precision != "fp32"
        and total_steps >= _LEAST_STEPS
        and block_flops <= _MOST_BLOCK_FLOPS
        and max(peaks_gib, default=math.inf) <= _MOST_OF_MEMORY * memory_gib
    )
