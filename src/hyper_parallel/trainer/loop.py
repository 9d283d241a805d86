"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.checkpoint.restore import restore_optimizer, restore_random_state
from hyper_parallel.checkpoint.snapshot import OptimizerState
from hyper_parallel.config import RunConfig
from hyper_parallel.core.collectives import all_ranks, reduce_over
from hyper_parallel.data import PreparedData, Row, Rows, collate
from hyper_parallel.distributed import forward_backward, plan_of
from hyper_parallel.distributed.apply import probe_on_ranks
from hyper_parallel.distributed.mesh import AXES
from hyper_parallel.errors import ConfigError, RunError
from hyper_parallel.models.initial_values import seed_for
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.optimizers import build_optimizers, learning_rate
from hyper_parallel.trainer.prefetch import Ahead
from hyper_parallel.trainer.state.records import RunState
from hyper_parallel.trainer.state.resume import Start
from hyper_parallel.trainer.step import Metrics, is_finite_on, take_step

logger = logging.getLogger(__name__)

_NON_FINITE_STEPS_LIMIT = 3
_EVALUATION_MICRO_BATCHES = 16  # collated at once on each rank

_WAY_OUT = "Lower optimizer.lr, add optimizer.warmup_steps, or check the model's weights."


class NotFiniteError(RunError):
    """Every rank raises it in the same step."""


class TrainingLoop:
    """Make it on every rank. `model` has the weights of `start`."""

    def __init__(self, config: RunConfig, model: nn.Module, data: PreparedData, start: Start) -> None:
        self._config, self._model, self._data, self._start = config, model, data, start
        self._plan, self._platform = plan_of(model), get_platform()
        self._data_rank = self._plan.data_rank(self._platform.get_rank())
        self._degrees = {axis: getattr(self._plan.strategy, axis) for axis in AXES}
        steps = data.steps(start.global_batch, self._data_rank, self._plan.data_ranks, start.state.position)
        self.batches = Ahead(steps, self._micro_batches)
        self.step = start.step
        """The steps that are done."""
        self.total_steps = config.train.steps or self.step + (steps.steps_left(config.train.epochs) or 0)
        if self.total_steps < self.step:
            raise ConfigError(f"{config.train.setting('steps')} is less than the {self.step} that the checkpoint has.")
        self._tokens_seen, self._non_finite_steps = start.state.tokens_seen, start.state.non_finite_steps
        self._sample: list[Mapping[str, Tensor]] | None = None
        self._is_end_checked = False
        self._optimizers = build_optimizers(model, config.optimizer)
        if start.checkpoint:
            for optimizer in self._optimizers:
                restore_optimizer(start.checkpoint, optimizer.params, optimizer.state_of)

    def run(self, votes: Callable[[], Sequence[int]]) -> Iterator[tuple[Metrics, list[int]]]:
        """Train, and yield each step's metrics with the largest of each of the ranks' `votes`."""
        self._prepare_generators()
        eval_every = self._config.train.eval_every or self.total_steps
        while self.step < self.total_steps:
            metrics = self._train_step()
            if self.step % eval_every == 0 or self.step == self.total_steps:
                metrics |= self.evaluate()
            own = torch.tensor([self._platform.peak_memory_bytes(), *votes()], device="cpu")
            peak_memory, *agreed = reduce_over(own, all_ranks(), dist.ReduceOp.MAX).tolist()
            yield metrics | {"peak_memory_gib": peak_memory / 2**30}, agreed

    @property
    def sound_step(self) -> int:
        """The last step whose weights are known to be good: only the forward and backward after it can show that."""
        return self.step if self._is_end_checked else self.step - self._non_finite_steps - 1

    def check(self, metrics: Metrics) -> None:
        """Call after each step, and after the evaluation before the first."""
        if not math.isfinite(held_out := metrics.get("eval_loss", 0.0)):
            raise NotFiniteError(f"The held-out loss is {held_out} after step {self.step}. {_WAY_OUT}")
        if self.step == self.total_steps:
            self.check_weights()

    def check_weights(self) -> None:
        """When no step follows to show whether they are good. It runs a micro-batch that has been trained on."""
        if self._sample is not None and not is_finite_on(self._model, self._sample):
            raise NotFiniteError(f"After the last step, the loss or its gradients are not finite. {_WAY_OUT}")
        self._is_end_checked = True

    def evaluate(self) -> Metrics:
        """The mean loss over all held-out labelled tokens, and over those of each source if there are several."""
        sets = self._data.evaluation
        if not sets:
            return {}
        self._model.eval()
        sums = {name: self._summed_loss(rows) for name, rows in sets.items()}
        self._model.train()
        apart = {f"eval_loss/{name}": sums[name] / rows.labelled_tokens for name, rows in sets.items() if len(sets) > 1}
        return {"eval_loss": sum(sums.values()) / sum(rows.labelled_tokens for rows in sets.values()), **apart}

    def state(self) -> RunState:
        return RunState(
            lineage=self._start.state.lineage,
            position=self.batches.position,
            tokens_seen=self._tokens_seen,
            non_finite_steps=self._non_finite_steps,
            degrees=self._degrees,
            precision=self._config.train.precision,
        )

    def optimizer_state(self) -> OptimizerState:
        return {name: state for optimizer in self._optimizers for name, state in optimizer.state.items()}

    def _prepare_generators(self) -> None:
        probe_on_ranks(self._model)  # probed now, so that no step differs by being a process's first
        checkpoint = self._start.checkpoint
        if checkpoint and self._start.state.degrees == self._degrees and restore_random_state(checkpoint):
            return
        # Ranks with different tokens get different dropout, and a resume does not draw the first steps' again.
        seed = seed_for(f"step {self.step}", self._config.train.seed) if self.step else self._config.train.seed
        torch.manual_seed(seed + self._platform.get_rank() // self._plan.strategy.tp)

    @torch.no_grad()
    def _summed_loss(self, rows: Rows) -> float:
        ranks, total = self._plan.data_ranks, 0.0
        at_once = _EVALUATION_MICRO_BATCHES * self._config.train.micro_batch * ranks
        for start in range(0, len(rows), at_once):
            counts: Metrics = {}
            own = [rows[number] for number in range(len(rows))[start:][:at_once][self._data_rank :: ranks]]
            total += forward_backward(self._model, self._micro_batches(own), counts).item() * counts["labelled_tokens"]
        return total

    def _train_step(self) -> Metrics:
        started = time.perf_counter()
        batch = self.batches.take(is_last=self.step + 1 == self.total_steps)
        lr = learning_rate(self._config.optimizer, self.step, self.total_steps)
        metrics = take_step(self._model, self._optimizers, batch.micro_batches, lr, self._config.train.clip_norm)
        self.step += 1
        self._check_finite(metrics["grad_norm"])
        if metrics["labelled_tokens"] and (self._sample is None or not self._non_finite_steps):
            self._sample = [each for each in batch.micro_batches if each["shift_labels"].max() >= 0][:1]
        step_s = time.perf_counter() - started
        self._tokens_seen += metrics["tokens"]
        return {
            "step": self.step,
            "epoch": batch.epoch,
            **metrics,
            "loss": metrics["loss"] if metrics["labelled_tokens"] else None,
            "lr": lr,
            "tokens_seen": self._tokens_seen,
            "step_s": step_s,
            "tokens_per_s": metrics["tokens"] / step_s,
            "time": time.time(),
        }

    def _micro_batches(self, rows: Sequence[Row]) -> list[Mapping[str, Tensor]]:
        size = self._config.train.micro_batch
        batches = [collate(rows[start : start + size]) for start in range(0, len(rows), size)]
        for batch in () if self._config.data.packing else batches:
            del batch["position_ids"]  # without them, rows are known to be whole, and take the plain causal kernel
        return list(batches)

    def _check_finite(self, grad_norm: float) -> None:
        if math.isfinite(grad_norm):
            self._non_finite_steps = 0
            return
        self._non_finite_steps += 1
        if self._non_finite_steps >= min(_NON_FINITE_STEPS_LIMIT, self.total_steps):
            raise NotFiniteError(
                f"The gradients were not finite in {self._non_finite_steps} steps in a row, up to step {self.step}. "
                f"{_WAY_OUT}"
            )
        logger.warning("Step %d is skipped, because the gradients' norm is %s.", self.step, grad_norm)
