"""What `train` would make of a config's `auto` settings, so that `verify` proves that run and no other."""

import logging
from typing import Any

from hyper_parallel.auto_parallel.local_run import choose
from hyper_parallel.blueprint import resolve_auto
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.patience import on_first_rank_outside_timeout
from hyper_parallel.data import PreparedData
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)


def chosen_by_train(config: RunConfig, data: PreparedData | None) -> dict[str, Any]:
    """Call on every rank. `config` may be for more ranks than there are. Without `data`, nothing pays for compiling."""
    strategy, ranks = config.parallel, get_platform().get_world_size()
    fits_these = strategy.dp_shard == "auto" and ranks % strategy.fewest_ranks == 0
    config = resolve_auto(config, get_platform(), ranks if fits_these else strategy.fewest_ranks)

    def with_compiling() -> dict[str, Any]:
        chosen, forecast = choose(config, data=data)
        if data and forecast.compiling_pays(config, data):
            logger.info("auto chose train.compile=true")
            chosen["train.compile"] = True
        return chosen

    return on_first_rank_outside_timeout(with_compiling)
