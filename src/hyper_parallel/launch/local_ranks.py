"""Ranks on this host, under torchrun's agent.

The agent gives its ranks 30 s after a signal, which is too little for a save, and as long after a failure, which is too
much. So it runs in a thread, and the main thread deals with both.
"""

import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from hyper_parallel.config import RunConfig
from hyper_parallel.disk import replace_text
from hyper_parallel.errors import HyperParallelError, RunError, error_named
from hyper_parallel.host import physical_cores
from hyper_parallel.launch.messages import say
from hyper_parallel.launch.rank import run_rank
from hyper_parallel.launch.remedies import host_memory_advice
from hyper_parallel.launch.rendezvous import HostInWorld
from hyper_parallel.launch.signals import STOP_SIGNALS, StopRequest, aborted, stop_requests
from hyper_parallel.launch.watchdog import death_of, unexpected
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background

_POLL_S = 0.05
_LINGER_S = 3.0  # what the ranks get to exit by themselves, once one has


class Attempt:
    """What one start of the ranks leaves in the launcher's scratch folder."""

    def __init__(self, scratch: Path, number: int) -> None:
        self._scratch, self.number = scratch, number

    def pid_file(self) -> Path:
        return self._scratch / f"{self.number}.{os.getpid()}.pid"

    def pids(self) -> set[int]:
        """Of the ranks that have started, and have not succeeded."""
        return {int(path.name.split(".")[1]) for path in self._scratch.glob(f"{self.number}.*.pid")}

    def announce(self, cause: HyperParallelError, _is_speaker: bool = True) -> None:
        if not self.cause():
            replace_text(self.pid_file().with_suffix(".cause"), json.dumps([type(cause).__name__, str(cause)]))

    def cause(self) -> HyperParallelError | None:
        file = min(self._scratch.glob(f"{self.number}.*.cause"), default=None)
        return error_named(*json.loads(file.read_text())) if file else None

    def shifted(self, by: int) -> "Attempt":
        return Attempt(self._scratch, self.number + by)


def start_local_ranks(
    entry_point: str, config: RunConfig, nproc: int, max_restarts: int, host: HostInWorld | None = None
) -> Any:
    """Without `host`, they are the whole world."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(physical_cores()) // nproc)))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # it would listen on every interface, for nothing
    multiprocessing.set_forkserver_preload([entry_point.partition(":")[0], __name__])
    logging.disable(logging.ERROR)  # the agent's account of a failure buries its cause
    with (
        tempfile.TemporaryDirectory(prefix="hyper-parallel-") as folder,
        stop_requests(is_deferred=True, can_abort=False) as request,
    ):
        scratch = Path(folder)
        start = elastic_launch(_agent_settings(scratch, nproc, max_restarts), _local_rank)

        def run_agent() -> Any:
            _block_stop_signals()
            return start(entry_point, config, scratch, host)

        agent = in_background(run_agent, "agent", daemon=False)
        _supervise(agent, Attempt(scratch, 0), request)
        logging.disable(logging.NOTSET)
        try:
            result = agent.result()[0]
        except ChildFailedError as failure:
            raise _first_cause(Attempt(scratch, max_restarts), failure, config, host) from None
    if isinstance(result, HyperParallelError):
        raise result
    return result


def _agent_settings(scratch: Path, nproc: int, max_restarts: int) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
        run_id=scratch.name,
        rdzv_backend="c10d",
        rdzv_endpoint=str(scratch / "agent"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        max_restarts=max_restarts,
        # CPU ranks are forked from one process that has done the imports. A process that may use a device cannot be.
        start_method="spawn" if get_platform().is_accelerator else "forkserver",
        logs_specs=DefaultLogsSpecs(log_dir=str(scratch / "logs")),
    )


def _block_stop_signals() -> None:
    """For the processes that this thread starts. Slurm and a terminal signal them all, and only ranks are to react."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # which that has undone


def _supervise(agent: Future[Any], attempt: Attempt, request: StopRequest) -> None:
    """Pass a stop signal on to the ranks, and kill those that linger after a failure, such as a frozen one."""
    told: set[int] = set()
    gone: set[int] = set()
    kill_time = None
    while not wait([agent], _POLL_S).done:
        if attempt.shifted(1).pids():
            attempt, kill_time = attempt.shifted(1), None
        pids = attempt.pids() - gone
        if request.signal:
            # The terminal has given Ctrl-C to the ranks too, and a second would abort them.
            _send(signal.SIGTERM if request.signal == signal.SIGINT else request.signal, pids - told)
            told |= pids
        if request.is_urgent:
            attempt.announce(aborted())
        if ended := pids - _send(0, pids):
            gone |= ended
            kill_time = kill_time or time.monotonic() + _LINGER_S
        if request.is_urgent or (kill_time and time.monotonic() > kill_time):
            _send(signal.SIGKILL, pids - gone)


def _send(number: int, pids: set[int]) -> set[int]:
    """Returns those that are there."""
    reached = set()
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            reached.add(pid)
    return reached


def _local_rank(entry_point: str, config: RunConfig, scratch: Path, host: HostInWorld | None) -> Any:
    if host:
        os.environ.update(host.variables, RANK=str(host.first_rank + int(os.environ["LOCAL_RANK"])))
    rank, attempt = int(os.environ["RANK"]), Attempt(scratch, int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    if attempt.number:
        cause = attempt.shifted(-1).cause() or RunError("The ranks died.")
        if not isinstance(cause, RunError):  # bad input or a stop. Only a success keeps the agent from restarting
            return cause
        if rank == 0:
            restarts = f"{attempt.number} of {os.environ['TORCHELASTIC_MAX_RESTARTS']}"
            say(f"warning: {cause}\nStarting again, restart {restarts}.", sys.stderr)
    attempt.pid_file().touch()
    try:
        result = run_rank(entry_point, config, None if host else scratch / "ranks", attempt.announce)
    except Exception as error:
        attempt.announce(error if isinstance(error, HyperParallelError) else unexpected(error, rank))
        os._exit(1)
    attempt.pid_file().unlink()
    return result


def _first_cause(
    attempt: Attempt, failure: ChildFailedError, config: RunConfig, host: HostInWorld | None
) -> HyperParallelError:
    """The ranks know which of them failed first. Only the agent knows how one died."""
    rank, first = failure.get_first_failure()
    rank, cause = rank + (host.first_rank if host else 0), attempt.cause()
    if cause and str(cause) != str(death_of(rank)):
        return cause
    ending = f"was killed by {first.signal_name()}" if first.exitcode < 0 else f"exited with {first.exitcode}"
    hint = f" The host may have run out of memory. {host_memory_advice(config)}" * (first.signal_name() == "SIGKILL")
    return RunError(f"Rank {rank} {ending}.{hint}")
