"""What the user watches: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from hyper_parallel.launch.messages import say
from hyper_parallel.trainer.step import Metrics

_SECONDS_BETWEEN_LINES = 5
_SHOWN = {"rewards/accuracies": "accuracy", "accuracy": "accuracy", "rewards/margins": "margin", "margin": "margin"}


def preferences(metrics: Metrics, prefix: str = "") -> str:
    """What follows the loss on a line, if the objective compares answers."""
    found = ((word, metrics.get(prefix + name)) for name, word in _SHOWN.items())
    return "".join(f"  {word} {value:.3f}" for word, value in found if isinstance(value, float))


@contextmanager
def progress(steps_done: int, total_steps: int) -> Iterator[Callable[[Metrics], None]]:
    started = time.monotonic()

    def status(metrics: Metrics) -> str:
        left = (time.monotonic() - started) / (metrics["step"] - steps_done) * (total_steps - metrics["step"])
        loss = "none" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
        return (
            f"step {metrics['step']}/{total_steps}  loss {loss}{preferences(metrics)}  "
            f"{metrics['tokens_per_s']:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        )

    def announce_evaluation(metrics: Metrics) -> None:
        if "eval_loss" in metrics:
            line = f"Held-out loss after step {metrics['step']}: {metrics['eval_loss']:.4f}"
            say(line + preferences(metrics, "eval_"), sys.stdout)

    if sys.stdout.isatty():
        with Progress(BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)) as bar:
            task = bar.add_task("first step", total=total_steps, completed=steps_done)

            def move_bar(metrics: Metrics) -> None:
                bar.update(task, completed=metrics["step"], description=status(metrics))
                announce_evaluation(metrics)

            yield move_bar
        return

    last_line = started

    def print_line(metrics: Metrics) -> None:
        nonlocal last_line
        if metrics["step"] in (steps_done + 1, total_steps) or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            say(status(metrics), sys.stdout)
            last_line = time.monotonic()
        announce_evaluation(metrics)

    yield print_line
