"""Context parallelism for LlamaFactory's own trainer, which gives one batch to `cp_size` neighbouring ranks."""

from collections.abc import Mapping
from typing import Any

from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.llamafactory.arguments import HyperParallelArguments
from hyper_parallel.integration.llamafactory.prepare import plan_ahead as cp_prepare_model
from hyper_parallel.integration.step_forward import SAME_ON_PEERS
from hyper_parallel.platform import get_platform

__all__ = ["cp_prepare_model", "get_cp_rank", "get_dp_rank", "shard_inputs_for_cp"]


def get_cp_rank(hp_args: HyperParallelArguments) -> int:
    return get_platform().get_rank() % hp_args.cp_size


def get_dp_rank(hp_args: HyperParallelArguments) -> int:
    return get_platform().get_rank() // hp_args.cp_size


def shard_inputs_for_cp(inputs: Mapping[str, Any], cp_rank: int, cp_size: int) -> dict[str, Any]:
    """`inputs` with a mark, on which the prepared model runs only this rank's tokens of them, for rows of any length.

    The tensors stay whole: which tokens a rank gets depends on the model, and a loss may need all the labels.
    """
    if not 0 <= cp_rank < cp_size:
        raise ConfigError(f"cp_rank={cp_rank} is not one of the {cp_size} context ranks. Use get_cp_rank.")
    return {**inputs, SAME_ON_PEERS: True} if cp_size > 1 else dict(inputs)
