"""Starting ranks on this host, or joining those that torchrun or `srun` started."""

import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from hyper_parallel.config import RunConfig, Strategy
from hyper_parallel.errors import ConfigError, HyperParallelError, InputError, RunError
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.messages import show_messages
from hyper_parallel.trainer.slurm import torchrun_variables

RankMain = Callable[[RunConfig, Path | None], Any]

# The launcher would handle these even where the caller has chosen to ignore them, as `nohup` does.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def launch(entry_point: str, config: RunConfig, nproc: int | None) -> Any:
    """Run `entry_point`, a `RankMain` named as `module:function`, on every rank, and return its result on the first.

    It is imported only on the ranks, so that the launcher does not spend seconds loading transformers.
    """
    if "RANK" not in os.environ:
        os.environ.update(torchrun_variables(os.environ))
    if "RANK" in os.environ:
        if nproc is not None and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
            raise ConfigError(f"--nproc {nproc} starts ranks, but torchrun or srun has done that. Leave it out.")
        return _run_rank(entry_point, config, None)
    nproc = _checked_nproc(nproc, config.parallel)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return _run_rank(entry_point, config, None) if nproc == 1 else _start_local_ranks(entry_point, config, nproc)


def use_cpu_unless_devices_for(nproc: int) -> None:
    """For checks, which are as good on CPU ranks."""
    if get_platform().is_accelerator and get_platform().device_count() < nproc:
        os.environ.update(CUDA_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")


def _checked_nproc(nproc: int | None, strategy: Strategy) -> int:
    platform = get_platform()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    devices = platform.device_count() if platform.is_accelerator and not is_hidden else None
    if nproc is None:
        nproc = devices if devices and strategy.dp_shard == "auto" else strategy.fewest_ranks
    if devices and nproc > devices:
        raise ConfigError(
            f"{nproc} ranks need as many {platform.device_type} devices, and this host has {devices}. "
            "Use fewer ranks, or start several hosts with torchrun or srun."
        )
    return nproc


def _run_rank(entry_point: str, config: RunConfig, meeting_file: Path | None) -> Any:
    show_messages(get_platform().get_rank())
    module, _, function = entry_point.partition(":")
    rank_main: RankMain = getattr(import_module(module), function)
    result = rank_main(config, meeting_file)
    dist.destroy_process_group()
    return result


def _start_local_ranks(entry_point: str, config: RunConfig, nproc: int) -> Any:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // nproc)))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # it would listen on every interface, for nothing
    # CPU ranks are forked from one process that has done the imports. A process that may use a device cannot be.
    start_method = "spawn" if get_platform().is_accelerator else "forkserver"
    multiprocessing.set_forkserver_preload([entry_point.partition(":")[0]])
    logging.disable(logging.ERROR)  # the launcher's account of a failure buries its cause
    with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as folder:
        scratch = Path(folder)
        settings = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=nproc,
            run_id=scratch.name,
            rdzv_backend="c10d",
            rdzv_endpoint=str(scratch / "agent"),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method=start_method,
            signals_to_handle=",".join(each.name for each in _STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN),
            logs_specs=DefaultLogsSpecs(log_dir=str(scratch / "logs")),
        )
        try:
            return elastic_launch(settings, _local_rank)(entry_point, config, scratch)[0]
        except ChildFailedError as failure:
            raise _first_cause(scratch, failure) from None
        except SignalException as stop:
            raise RunError(f"The run was stopped by {stop.sigval.name}.") from None
        finally:
            logging.disable(logging.NOTSET)


def _local_rank(entry_point: str, config: RunConfig, scratch: Path) -> Any:
    try:
        return _run_rank(entry_point, config, scratch / "ranks")
    except Exception as error:
        rank = os.environ["RANK"]
        is_ours = isinstance(error, HyperParallelError)
        message = str(error) if is_ours else f"Rank {rank} failed:\n{traceback.format_exc()}"
        report = {"time": time.time(), "message": message, "is_input": isinstance(error, InputError)}
        (scratch / f"{rank}.draft").write_text(json.dumps(report))
        (scratch / f"{rank}.draft").rename(scratch / f"{rank}.error")
        sys.stdout.flush()
        if not is_ours:  # it may be only a lost connection, and the launcher reports the first rank that it finds dead
            time.sleep(2)
        os._exit(1)  # a clean exit would wait for collectives that will never finish


def _first_cause(scratch: Path, failure: ChildFailedError) -> HyperParallelError:
    """When one rank fails the others do too, with errors about lost connections."""
    reports = {int(path.stem): json.loads(path.read_text()) for path in scratch.glob("*.error")}
    rank, first = failure.get_first_failure()
    if rank not in reports:
        ending = f"was killed by {first.signal_name()}" if first.exitcode < 0 else f"exited with {first.exitcode}"
        hint = " The host may have run out of memory." if first.signal_name() == "SIGKILL" else ""
        return RunError(f"Rank {rank} {ending}.{hint}")
    report = min(reports.values(), key=lambda report: report["time"])
    return (InputError if report["is_input"] else RunError)(report["message"])
