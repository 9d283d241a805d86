"""What `train` would make of a config's `auto` settings, so that `verify` proves that run and no other."""

import logging
from typing import Any

import torch.distributed as dist

from hyper_parallel.auto_parallel.local_run import choose
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import broadcast_json
from hyper_parallel.data import PreparedData, outside_timeout
from hyper_parallel.distributed.mesh import resolve_degrees

logger = logging.getLogger(__name__)


def chosen_by_train(config: RunConfig, data: PreparedData | None) -> dict[str, Any]:
    """Call on every rank. `config` may be for more ranks than there are. Without `data`, nothing pays for compiling."""
    strategy, ranks = config.parallel, dist.get_world_size()
    fits_these = strategy.dp_shard == "auto" and ranks % strategy.fewest_ranks == 0
    strategy = resolve_degrees(strategy, ranks if fits_these else strategy.fewest_ranks)
    config = config.model_copy(update={"parallel": strategy})
    if config.train.global_batch == "auto":
        rows = config.train.micro_batch * strategy.dp_replicate * int(strategy.dp_shard)
        config = config.with_values({"train.global_batch": rows})

    def with_compiling() -> dict[str, Any]:
        chosen, forecast = choose(config)
        if data and forecast.compiling_pays(config, data):
            logger.info("auto chose train.compile=true")
            chosen["train.compile"] = True
        return chosen

    return broadcast_json(outside_timeout(with_compiling if dist.get_rank() == 0 else dict), dist.group.WORLD)
