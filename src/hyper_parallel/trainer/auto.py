"""The `auto` settings that need the estimator, and the estimate that a run prints before it loads anything."""

import logging
import os
from typing import Any

import torch.distributed as dist

from hyper_parallel.auto_parallel import Estimator
from hyper_parallel.auto_parallel.local_device import describe_local
from hyper_parallel.auto_parallel.sapp_nd.advice import advise
from hyper_parallel.auto_parallel.sapp_nd.estimator import as_overrides, chosen_values
from hyper_parallel.config import RunConfig
from hyper_parallel.core.agreement import broadcast_json
from hyper_parallel.data import outside_timeout
from hyper_parallel.errors import ConfigError
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)


def fit_to_devices(config: RunConfig) -> RunConfig:
    """Call on every rank. The first one chooses `pp_layers`, `recompute` and `swap` where they are `auto`."""
    is_first = get_platform().get_rank() == 0
    chosen = broadcast_json(outside_timeout(lambda: _choose(config) if is_first else None), dist.group.WORLD)
    for key, value in chosen.items():
        name, _, field = key.partition(".")
        section = getattr(config, name)
        config = config.model_copy(update={name: type(section)(**dict(section) | {field: value})})
    return config


def _choose(config: RunConfig) -> dict[str, Any]:
    platform = get_platform()
    ranks = platform.get_world_size()
    as_it_runs = config.model_copy(update={"estimate": type(config.estimate)()})
    try:
        estimator = Estimator(as_it_runs, describe_local(int(os.environ.get("LOCAL_WORLD_SIZE", ranks))))
        estimate = estimator.estimate(ranks)
        advice = None if estimate.fits else advise(estimator, estimate.placement)
    except Exception as error:  # what is wrong with the run itself is reported when its model is built
        if config.memory.budget_gib != "auto":
            raise ConfigError(
                f"{config.memory.setting('budget_gib')} needs an estimate, which failed: {error}"
            ) from None
        if not isinstance(error, ConfigError):
            logger.info("There is no estimate for this model, so `auto` recomputes and swaps nothing.")
        logger.debug("The estimate failed.", exc_info=True)
        return {}
    logger.info(
        "Estimate: %.2f GiB of %.2f on the fullest rank, and %.3g s a step.",
        estimate.peak_gib,
        estimate.budget_gib,
        estimate.step_s,
    )
    chosen = chosen_values(estimate.placement)
    if told := as_overrides({key: value for key, value in chosen.items() if value != "none"}):
        logger.info("auto chose %s", " ".join(told))
    if not estimate.has_headroom:
        logger.warning("%s%s", estimate.verdict, f" It would fit with {advice}." if advice else "")
    return chosen
