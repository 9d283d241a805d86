"""Starting ranks on this host, or joining those that torchrun or `srun` started."""

import os
import sys
from typing import Any

from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

from hyper_parallel.config import RunConfig, Strategy
from hyper_parallel.errors import ConfigError, HyperParallelError
from hyper_parallel.launch import slurm
from hyper_parallel.launch.local_ranks import start_local_ranks
from hyper_parallel.launch.messages import say
from hyper_parallel.launch.rank import run_alone, run_rank
from hyper_parallel.launch.rendezvous import rendezvous_of_launchers
from hyper_parallel.network import use_loopback
from hyper_parallel.platform import get_platform


def launch(entry_point: str, config: RunConfig, nproc: int | None, max_restarts: int = 0) -> Any:
    """Call `entry_point`, named as `module:function`, with `config` on every rank, and return its result on the first.

    It is imported only on the ranks, so that the launcher does not spend seconds loading transformers.
    """
    os.environ.update(slurm.as_in_salloc(os.environ))
    # Outside a step of srun's, `--nproc` is meant, whatever the job has asked for.
    is_no_task = "RANK" in os.environ or (nproc is not None and "SLURM_STEP_ID" not in os.environ)
    task = {} if is_no_task else slurm.torchrun_variables(os.environ)
    os.environ.update(task)
    if "RANK" not in os.environ:
        return _start_on_this_host(entry_point, config, nproc, max_restarts)
    if max_restarts:
        raise ConfigError("torchrun or srun started these ranks. Give --max-restarts to torchrun, or requeue.")
    if task and slurm.has_one_task_on_each_host(os.environ) and (nproc > 1 if nproc else _device_count()):
        return _start_on_each_host(entry_point, config, nproc)
    if nproc is not None and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
        raise ConfigError(
            f"--nproc {nproc} starts ranks, but torchrun or srun has done that. Leave it out"
            f"{', or give Slurm --ntasks-per-node=1' * bool(task)}."
        )
    if task:
        _warn_of_waste(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return run_rank(entry_point, config, None, _print_cause)


def has_launcher() -> bool:
    """Whether torchrun or `srun` started this process as a rank."""
    return "RANK" in os.environ or bool(slurm.torchrun_variables(os.environ | slurm.as_in_salloc(os.environ)))


def use_cpu_unless_devices_for(nproc: int) -> None:
    """For checks, which are as good on CPU ranks."""
    if 0 < _device_count() < nproc and not has_launcher():
        os.environ.update(CUDA_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")


def _start_on_this_host(entry_point: str, config: RunConfig, nproc: int | None, max_restarts: int) -> Any:
    if unused := slurm.unused_hosts(os.environ):
        if nproc is None:
            raise ConfigError(f"{unused} To use only this host, give --nproc.")
        say(f"warning: {unused}", sys.stderr)
    nproc = _checked_nproc(nproc, config.parallel)
    _warn_of_waste(nproc)
    use_loopback()
    if nproc == 1 and not max_restarts:
        return run_alone(entry_point, config)
    return start_local_ranks(entry_point, config, nproc, max_restarts)


def _start_on_each_host(entry_point: str, config: RunConfig, nproc: int | None) -> Any:
    nproc = _checked_nproc(nproc, config.parallel, hosts=int(os.environ["WORLD_SIZE"]))
    _warn_of_waste(nproc)
    with rendezvous_of_launchers(nproc, config.parallel.timeout_s) as host:
        return start_local_ranks(entry_point, config, nproc, 0, host)


def _warn_of_waste(ranks_here: int) -> None:
    if get_platform().get_rank() == 0:
        for warning in slurm.waste(os.environ, ranks_here, _device_count()):
            say(f"warning: {warning}", sys.stderr)


def _device_count() -> int:
    """0 where the ranks will run on the CPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return get_platform().device_count() if get_platform().is_accelerator and not is_hidden else 0


def _checked_nproc(nproc: int | None, strategy: Strategy, hosts: int = 1) -> int:
    platform, devices = get_platform(), _device_count()
    if nproc is None:
        nproc = devices if devices and strategy.dp_shard == "auto" else max(strategy.fewest_ranks // hosts, 1)
    if devices and nproc > devices:
        raise ConfigError(
            f"{nproc} ranks need as many {platform.device_type} devices, and this host has {devices}. "
            "Use fewer ranks, or start several hosts with torchrun or srun."
        )
    return nproc


def _print_cause(cause: HyperParallelError, is_speaker: bool) -> None:
    try:
        raise cause from None
    except HyperParallelError:
        ErrorHandler().record_exception(cause)  # torchrun's last words then show it too
    if is_speaker:
        say(cause.for_user(), sys.__stderr__)
