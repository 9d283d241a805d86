"""`train.best` and `train.patience`: which evaluation was the best, and how many have followed it."""

import logging
import math
from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from hyper_parallel.config import TrainConfig
from hyper_parallel.config.objective import FORMULA_KEYS
from hyper_parallel.core.communication.agreement import broadcast_json, on_first_rank
from hyper_parallel.errors import ConfigError, one_of
from hyper_parallel.trainer.callbacks.base import LockstepCallback
from hyper_parallel.trainer.callbacks.hooks import Hooks
from hyper_parallel.trainer.loop import TrainingLoop
from hyper_parallel.trainer.preparation import Preparation
from hyper_parallel.trainer.state.records import BestSoFar
from hyper_parallel.trainer.step import Metrics

logger = logging.getLogger(__name__)

_LOSSES = ("loss", "perplexity", "cross_entropy")


class Best(LockstepCallback):
    """It keeps `loop.best`, from which saving, the loop's end and the export follow."""

    def __init__(self, loop: TrainingLoop, hooks: Hooks) -> None:
        self._loop, self._train = loop, loop.prepared.config.train
        self._is_named_by_evaluation = not hooks.has_users("on_step")
        self._is_greater_better = self._train.greater_is_better
        if self._train.best and self._is_greater_better is None:
            losses = (*_LOSSES, *{"divergence"} & set(loop.prepared.objective.needs))
            self._is_greater_better = not self._train.best.partition("/")[0].endswith(losses)
            if self._is_greater_better:
                logger.info("The highest %s is the best. If not, set train.greater_is_better=false.", self._train.best)
        sizes = [(rows.tokens, rows.labelled_tokens) for rows in loop.prepared.data.evaluation.values()]
        extreme = "highest" if self._is_greater_better else "lowest"
        objective, name = loop.prepared.objective, loop.prepared.objective_name
        formula = "".join(f" {key}={getattr(objective, key)}" for key in FORMULA_KEYS.get(name, ()))
        self._measured_on = f"{extreme} {self._train.best} of {name}{formula} on {sizes}"

    def on_start(self, run: Any) -> None:
        start, series = self._loop.start, self._loop.prepared.folder.checkpoints
        if not (self._train.best and (earlier := start.state.best)):
            return
        if earlier.measured_on == self._measured_on and earlier.step in on_first_rank(series.steps, dist.group.WORLD):
            self._loop.best = earlier.model_copy(update={"evaluations_since": 0}) if start.is_branch else earlier
        else:
            logger.warning(
                "train.best starts anew. Step %d was the best, but it was measured otherwise, or is not in %s.",
                earlier.step,
                series.folder,
            )

    def on_evaluate(self, run: Any, metrics: Metrics) -> None:
        if self._train.best and not self._loop.step and self._is_named_by_evaluation:
            self._value_in(metrics)

    def on_step(self, run: Any, metrics: Metrics) -> None:
        loop = self._loop
        if not (self._train.best and loop.is_evaluation_due):
            return
        value, best = self._value_in(metrics), loop.best
        sign = 1 if self._is_greater_better else -1
        if value is not None and math.isfinite(value) and (best is None or sign * value > sign * best.value):
            loop.best = BestSoFar(step=loop.step, value=value, measured_on=self._measured_on)
        elif best:
            loop.best = best.model_copy(update={"evaluations_since": best.evaluations_since + 1})
        if loop.is_out_of_patience:
            logger.info("The run finishes after step %d, because of %s.", loop.step, self._train.setting("patience"))

    def _value_in(self, metrics: Metrics) -> float | None:
        """The first rank's, since a callback's metrics may differ between ranks."""
        own = {name: value for name, value in metrics.items() if isinstance(value, int | float | None)}
        numbers = broadcast_json(own, dist.group.WORLD)
        del numbers["step"]
        _check_among(self._train, numbers)
        return numbers[self._train.best]


def check_best(prepared: Preparation, hooks: Hooks) -> None:
    """As far as can be told before there is a model."""
    train, sets = prepared.config.train, prepared.data.evaluation
    if train.best and not prepared.evaluates:
        raise ConfigError(f"{train.setting('best')} needs evaluations. Set data.eval, and train.eval_every.")
    if train.best and prepared.objective_name == "sft" and not hooks.users_callbacks:
        _check_among(train, ["eval_loss"] * bool(sets) + [f"eval_loss/{name}" for name in sets if len(sets) > 1])


def _check_among(train: TrainConfig, names: Collection[str]) -> None:
    if train.best not in names:
        way_out = f"Use {one_of(names)}" if names else "Set data.eval"
        raise ConfigError(f"{train.setting('best')} is no metric of this run's evaluations. {way_out}.")
