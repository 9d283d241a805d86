"""The life of one rank's process."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hyper_parallel.config import RunConfig
from hyper_parallel.errors import HyperParallelError
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import show_messages
from hyper_parallel.launch.rendezvous import rendezvous
from hyper_parallel.launch.signals import STOP_SIGNALS, stop_requests
from hyper_parallel.launch.slurm import check_device_binding
from hyper_parallel.launch.watchdog import Announce, Watchdog
from hyper_parallel.platform import get_platform

_SHOW_CURSOR = "\x1b[?25h"


def run_alone(entry_point: str, config: RunConfig) -> Any:
    with stop_requests(is_deferred=False):
        get_platform().join_world(config.parallel.timeout_s)
        result = _call(entry_point, config)
    dist.destroy_process_group()
    return result


def run_rank(entry_point: str, config: RunConfig, store_file: Path | None, announce: Announce) -> Any:
    """Once the ranks have met, this returns on all of them, or ends the process on all."""

    def tidy_and_announce(cause: HyperParallelError, is_speaker: bool) -> None:
        announce(cause, is_speaker)
        if sys.__stdout__ and sys.__stdout__.isatty():  # the progress bar will not get to do it
            print(end=_SHOW_CURSOR, file=sys.__stdout__, flush=True)

    store = rendezvous(config.parallel.timeout_s, store_file)
    watchdog = Watchdog(store, config.parallel.timeout_s, tidy_and_announce)
    with stop_requests(is_deferred=True, can_abort=False):  # while the rank ends, which its launcher may hasten
        try:
            with stop_requests(is_deferred=False):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # our launcher blocks them until here
                _join_world(config.parallel.timeout_s, store)
                watchdog.watch_neighbour()
                result = _call(entry_point, config)
            watchdog.finish()
        except Exception as error:
            watchdog.fail(error)
    dist.destroy_process_group()
    return result


def _join_world(timeout_s: float, store: dist.Store) -> None:
    platform = get_platform()
    if platform.is_accelerator:
        check_device_binding(os.environ, platform.device_count())
    platform.join_world(timeout_s, store)


def _call(entry_point: str, config: RunConfig) -> Any:
    show_messages(get_platform().get_rank())
    module, _, function = entry_point.partition(":")
    with without_collector():
        run = getattr(import_module(module), function)
    return run(config)
