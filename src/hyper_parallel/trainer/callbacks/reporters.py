"""Where each step's metrics go, besides the terminal."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

from hyper_parallel.config import RunConfig
from hyper_parallel.errors import ConfigError, RunError
from hyper_parallel.trainer.loop import Metrics
from hyper_parallel.trainer.state.folder import RunFolder
from hyper_parallel.trainer.state.resume import Start

Report = Callable[[Metrics], None]


def check_reporters(config: RunConfig) -> None:
    for name in config.output.report_to:
        if find_spec(name) is None:
            raise ConfigError(f"output.report_to names {name}, which is not installed. Run: pip install {name}")


def reporters(config: RunConfig, folder: RunFolder, start: Start) -> list[AbstractContextManager[Report]]:
    extras = {"tensorboard": _tensorboard, "wandb": _wandb}
    wanted = dict.fromkeys(config.output.report_to)
    return [_metrics_file(folder), *(extras[name](config, folder, start) for name in wanted)]


@contextmanager
def _metrics_file(folder: RunFolder) -> Iterator[Report]:
    def report(metrics: Metrics) -> None:
        try:
            with folder.metrics_file.open("a", encoding="utf-8") as file:
                # JSON has no NaN, so what is not a number is null.
                file.write(json.dumps(dict.fromkeys(metrics) | _numbers(metrics)) + "\n")
        except OSError as error:
            raise RunError(f"{folder.metrics_file} cannot be written to: {error.strerror}.") from None

    yield report


@contextmanager
def _tensorboard(_config: RunConfig, folder: RunFolder, start: Start) -> Iterator[Report]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=start.step + 1) as writer:

        def report(metrics: Metrics) -> None:
            for name, value in _numbers(metrics).items():
                if name not in ("step", "time"):
                    writer.add_scalar(name, value, metrics["step"], walltime=metrics["time"])

        yield report


@contextmanager
def _wandb(config: RunConfig, folder: RunFolder, start: Start) -> Iterator[Report]:
    import wandb

    with wandb.init(
        id=start.state.lineage.run_id, resume="allow", name=folder.path.resolve().name, dir=folder.path
    ) as run:
        run.config.update(config.model_dump(mode="json"), allow_val_change=True)  # the layout may have changed
        yield lambda metrics: run.log(_numbers(metrics), step=metrics["step"])


def _numbers(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
