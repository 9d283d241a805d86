"""For a run on this machine's devices: the `auto` settings that need the estimator, and the estimate it prints."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.auto_parallel.local_device import built_in_name, describe_local
from hyper_parallel.auto_parallel.run_length import TrainingData, rows_and_tokens
from hyper_parallel.auto_parallel.sapp_nd.advice import advise, advise_host, advise_lora
from hyper_parallel.auto_parallel.sapp_nd.estimator import Estimator, chosen_values, in_short
from hyper_parallel.auto_parallel.sapp_nd.images.found import images_of
from hyper_parallel.auto_parallel.sapp_nd.images.load import Images
from hyper_parallel.auto_parallel.sapp_nd.job import Job
from hyper_parallel.auto_parallel.sapp_nd.placement import Placement
from hyper_parallel.auto_parallel.sapp_nd.result import Estimate
from hyper_parallel.auto_parallel.sapp_nd.terms import GIB
from hyper_parallel.config import RunConfig
from hyper_parallel.data import PreparedData
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.build import load_model_config
from hyper_parallel.objectives import Objective, objective_for
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)

# Compiling a kind of block takes up to a minute. The gain is only an estimate, so it has to cover that twice.
_COMPILING_S = 120


class Forecast(NamedTuple):
    """For one token of a step on all ranks."""

    step_s: float = 0.0
    saved_by_compiling_s: float = 0.0
    at_peak_s: float | None = None
    """What the model's operations would take at the devices' peak rate, if that is known."""
    peaks_gib: Sequence[float] = ()
    """The memory of each rank of a pipeline, for a whole step."""
    needs_data: bool = False
    """Nothing is chosen yet, since rows of `data.seq_len` would need a last resort, and the data's may be shorter."""
    split_s: Sequence[float] = ()
    """A whole step's compute, exposed transfer and bubble."""

    def compiling_pays(self, config: RunConfig, data: TrainingData) -> bool:
        """By the whole run, so that a resume decides as the start did."""
        train, (rows, tokens) = config.train, rows_and_tokens(data)
        mean_row = tokens / rows if rows else config.data.seq_len
        total = train.steps * int(train.global_batch) * mean_row if train.steps else train.epochs * tokens
        if train.max_minutes and self.step_s:
            total = min(total, train.max_minutes * 60 / self.step_s)
        cost_s = _COMPILING_S * config.parallel.pp  # stages compile one after another, while the others wait
        return train.compile == "auto" and config.parallel.timeout_s > cost_s < total * self.saved_by_compiling_s


def peak_estimator(config: RunConfig, objective: Objective | None = None) -> Callable[[dict[str, Any]], float]:
    """From other values for some keys to the GiB that the fullest of these ranks would need."""
    estimator, ranks = _local_estimator(config, objective), get_platform().get_world_size()
    return lambda values: (
        estimator.place(Job.of(with_chosen(estimator.config, values), estimator.device, ranks)).peak / GIB
    )


def _local_estimator(config: RunConfig, objective: Objective | None, images: Images | None = None) -> Estimator:
    as_it_runs = config.model_copy(update={"estimate": type(config.estimate)()})
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", get_platform().get_world_size()))
    return Estimator(as_it_runs, describe_local(ranks_here), objective=objective, images=images)


def with_chosen(config: RunConfig, values: dict[str, Any]) -> RunConfig:
    for key, value in values.items():
        name, _, field = key.partition(".")
        section = getattr(config, name)
        if name == "objective":  # its name need not be that of an instance which the run was given
            config = config.with_values({key: value})
            continue
        config = config.model_copy(update={name: type(section)(**dict(section) | {field: value})})
    return config


def choose(
    config: RunConfig, objective: Objective | None = None, data: PreparedData | None = None, may_ask: bool = False
) -> tuple[dict[str, Any], Forecast]:
    """`pp_layers`, the keys of `memory` and the cache, where they are open. `config` has a number for every degree.

    With `may_ask`, the forecast may say that it `needs_data`.
    """
    load_model_config(config.model)  # its errors are no mere lack of an estimate, nor are the next line's
    objective = objective or objective_for(config.objective)
    try:
        estimator = _local_estimator(config, objective, images_of(config, data) if data else None)
        estimate = estimator.estimate(config.parallel.fewest_ranks)
        if _has_last_resort(estimate.placement) and not (config.data.packing or config.data.streaming):
            if may_ask and not data:
                return {}, Forecast(needs_data=True)
            if data and data.longest_row < config.data.seq_len:
                estimator = estimator.with_values({"data.seq_len": data.longest_row})
                estimate = estimator.estimate(config.parallel.fewest_ranks)
        advice = "" if estimate.fits else _advice(estimator, estimate.placement)
        forecast = _forecast(estimator, estimate)
    except Exception as error:  # what is wrong with the run itself is reported when its model is built
        if config.memory.budget_gib != "auto":
            raise ConfigError(
                f"{config.memory.setting('budget_gib')} needs an estimate, which failed: {error}"
            ) from None
        if not isinstance(error, ConfigError):
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            logger.info("There is no estimate for this model (%s), so `auto` recomputes and swaps nothing.", reason)
        logger.debug("The estimate failed.", exc_info=True)
        return {}, Forecast()
    logger.info(
        "Estimate: %.2f GiB of %.2f on the fullest rank, and %.3g s a step.",
        estimate.peak_gib,
        estimate.budget_gib,
        estimate.step_s,
    )
    if estimator.model.images.rows:
        logger.info("%s", estimator.model.images.note)
    chosen = chosen_values(estimate.placement)
    if told := in_short({key: value for key, value in chosen.items() if value != "none"}):
        logger.info("auto chose %s", " ".join(told))
    if not estimate.has_headroom:
        logger.warning("%s%s", estimate.verdict, f" It would fit with {advice}." if advice else "")
    return chosen, forecast


def _has_last_resort(placement: Placement) -> bool:
    return any(f"memory.{key}" in chosen_values(placement) for key in placement.savings)


def _advice(estimator: Estimator, placement: Placement) -> str:
    host_gib = advise_host(estimator, placement)
    ways = (
        advise(estimator, placement),
        host_gib and f"{host_gib:,} GiB on each host",
        advise_lora(estimator, placement),
    )
    return ", or with ".join(str(way) for way in ways if way)


def _forecast(estimator: Estimator, estimate: Estimate) -> Forecast:
    job, saved_s = estimate.placement.job, 0.0
    if job.config.train.compile == "auto" and job.strategy.pp_schedule != "zbv" and job.device.type != "npu":
        config = with_chosen(job.config, chosen_values(estimate.placement) | {"train.compile": True})
        compiled = estimator.place(Job.of(config, job.device, job.devices))
        saved_s = (estimate.step_s - compiled.time.step_s) * (
            compiled.is_safe or compiled.peak <= estimate.placement.peak
        )
    tokens = job.tokens
    at_peak_s = estimate.mfu * estimate.step_s / tokens if built_in_name(job.device.name) else None
    peaks_gib = [each.peak_gib for each in estimate.stages]
    return Forecast(estimate.step_s / tokens, saved_s / tokens, at_peak_s, peaks_gib, split_s=estimate.placement.split)
