"""The training loop."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.config import RunConfig
from hyper_parallel.core.collectives import all_ranks, reduce_over
from hyper_parallel.core.optimizer.clip import clip_grad_norm_
from hyper_parallel.data import PreparedData, Rows, StepOrder, collate
from hyper_parallel.distributed import forward_backward, plan_of
from hyper_parallel.errors import RunError
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.optimizers import build_optimizers, learning_rate

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]

_NON_FINITE_STEPS_LIMIT = 3
_EVALUATION_MICRO_BATCHES = 16  # collated at once on each rank


class TrainingLoop:
    """Iterating over it on every rank trains the model, and yields each step's metrics."""

    def __init__(self, config: RunConfig, model: nn.Module, data: PreparedData) -> None:
        self._config, self._model, self._data = config, model, data
        self._plan, self._platform = plan_of(model), get_platform()
        self._data_rank = self._plan.data_rank(self._platform.get_rank())
        self._optimizers = build_optimizers(model, config.optimizer)
        train = config.train
        self._order = StepOrder(
            rows=len(data.train), global_batch=int(train.global_batch), shuffle=config.data.shuffle, seed=train.seed
        )
        self.total_steps = train.steps or train.epochs * self._order.steps_per_epoch
        self._tokens_seen = self._non_finite_steps = 0

    def __iter__(self) -> Iterator[Metrics]:
        # Ranks with different tokens get different dropout.
        torch.manual_seed(self._config.train.seed + self._platform.get_rank() // self._plan.strategy.tp)
        eval_every = self._config.train.eval_every or self.total_steps
        for step in range(1, self.total_steps + 1):
            metrics = self._train_step(step)
            if self._data.eval is not None and (step % eval_every == 0 or step == self.total_steps):
                metrics["eval_loss"] = self.evaluate(self._data.eval)
            yield metrics

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> float:
        """The mean loss over all labelled tokens of `rows`."""
        self._model.eval()
        at_once = _EVALUATION_MICRO_BATCHES * self._config.train.micro_batch * self._plan.data_ranks
        total = 0.0
        for start in range(0, len(rows), at_once):
            counts: Metrics = {}
            loss = forward_backward(self._model, self._own_batches(rows, range(len(rows))[start:][:at_once]), counts)
            total += loss.item() * counts["labelled_tokens"]
        self._model.train()
        return total / rows.labelled_tokens

    def _train_step(self, step: int) -> Metrics:
        started = time.perf_counter()
        counts: Metrics = {}
        loss = forward_backward(self._model, self._own_batches(self._data.train, self._order.rows_of(step - 1)), counts)
        grad_norm = clip_grad_norm_(self._model.parameters(), self._config.train.clip_norm or math.inf).item()
        lr = learning_rate(self._config.optimizer, step - 1, self.total_steps)
        if self._is_sound(step, grad_norm):
            for optimizer in self._optimizers:
                optimizer.step(lr)
        self._model.zero_grad()
        self._platform.synchronize()
        peak_memory = reduce_over(torch.tensor(self._platform.peak_memory_bytes()), all_ranks(), dist.ReduceOp.MAX)
        step_s = time.perf_counter() - started
        self._tokens_seen += counts["tokens"]
        return {
            "step": step,
            "epoch": self._order.epoch_of(step - 1) + 1,
            "loss": loss.item() if counts["labelled_tokens"] else None,
            "grad_norm": grad_norm,
            "lr": lr,
            **{name: value.item() if isinstance(value, Tensor) else value for name, value in counts.items()},
            "tokens_seen": self._tokens_seen,
            "step_s": step_s,
            "tokens_per_s": counts["tokens"] / step_s,
            "peak_memory_gib": peak_memory.item() / 2**30,
            "time": time.time(),
        }

    def _own_batches(self, rows: Rows, numbers: Sequence[int]) -> list[dict[str, Tensor]]:
        own, size = numbers[self._data_rank :: self._plan.data_ranks], self._config.train.micro_batch
        return [collate([rows[number] for number in own[start : start + size]]) for start in range(0, len(own), size)]

    def _is_sound(self, step: int, grad_norm: float) -> bool:
        """The norm is the same on every rank, so they all decide alike."""
        if math.isfinite(grad_norm):
            self._non_finite_steps = 0
            return True
        self._non_finite_steps += 1
        if self._non_finite_steps == min(_NON_FINITE_STEPS_LIMIT, self.total_steps):
            raise RunError(
                f"The gradients were not finite in {self._non_finite_steps} steps in a row, up to step {step}. "
                "Lower optimizer.lr, add optimizer.warmup_steps, or check the model's weights."
            )
        logger.warning("Step %d is skipped, because the gradients' norm is %s.", step, grad_norm)
        return False
