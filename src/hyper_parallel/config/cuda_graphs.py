"""The settings with which a step cannot be one CUDA graph."""

from collections.abc import Mapping

from hyper_parallel.config.memory import MemoryConfig
from hyper_parallel.config.parallel import Strategy
from hyper_parallel.errors import ConfigError

GRAPH_KEEPS_ALL_ON_CARD = "A CUDA graph rules out swapping and offloading. train.cuda_graphs=auto allows them."
BIAS_COUNTS_TOKENS = "optimizer.router_bias_rate counts each step's real tokens"


def why_no_graph(strategy: Strategy, memory: MemoryConfig) -> str | None:
    swaps, offloads = (each not in ("none", "auto") for each in (memory.swap, memory.offload))
    causes = {
        f"parallel.cp={strategy.cp} cuts its transfers and kernels to each step's documents": strategy.cp > 1,
        f"parallel.ep={strategy.ep} sizes its transfers on the host": strategy.ep > 1,
        f"the stages of parallel.pp={strategy.pp} follow each step's shapes on the host": strategy.pp > 1,
        f"with memory.swap={memory.swap} the host takes part in each copy": swaps,
        f"with memory.offload={memory.offload} the host takes part in each copy": offloads,
    }
    return first_cause(causes)


def first_cause(causes: Mapping[str, object]) -> str | None:
    return next((cause for cause, holds in causes.items() if holds), None)


def graph_refusal(cause: str) -> ConfigError:
    return ConfigError(f"train.cuda_graphs=true cannot make the step one graph: {cause}. Use train.cuda_graphs=auto.")
