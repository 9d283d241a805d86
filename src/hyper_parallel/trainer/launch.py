"""Starting ranks on this host, or joining those that torchrun or `srun` started."""

import os
import sys
from typing import Any

from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

from hyper_parallel.config import RunConfig, Strategy
from hyper_parallel.errors import ConfigError, HyperParallelError
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.local_ranks import start_local_ranks
from hyper_parallel.trainer.rank import run_alone, run_rank
from hyper_parallel.trainer.slurm import torchrun_variables


def launch(entry_point: str, config: RunConfig, nproc: int | None, max_restarts: int = 0) -> Any:
    """Call `entry_point`, named as `module:function`, with `config` on every rank, and return its result on the first.

    It is imported only on the ranks, so that the launcher does not spend seconds loading transformers.
    """
    if "RANK" not in os.environ:
        os.environ.update(torchrun_variables(os.environ))
    if "RANK" in os.environ:
        if nproc is not None and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
            raise ConfigError(f"--nproc {nproc} starts ranks, but torchrun or srun has done that. Leave it out.")
        if max_restarts:
            raise ConfigError("torchrun or srun started these ranks. Give --max-restarts to torchrun, or requeue.")
        return run_rank(entry_point, config, None, _print_cause)
    nproc = _checked_nproc(nproc, config.parallel)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if nproc == 1 and not max_restarts:
        return run_alone(entry_point, config)
    return start_local_ranks(entry_point, config, nproc, max_restarts)


def has_launcher() -> bool:
    """Whether torchrun or `srun` started this process as a rank."""
    return "RANK" in os.environ or bool(torchrun_variables(os.environ))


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


def _print_cause(cause: HyperParallelError, is_speaker: bool) -> None:
    try:
        raise cause from None
    except HyperParallelError:
        ErrorHandler().record_exception(cause)  # torchrun's last words then show it too
    if is_speaker:
        print(cause.for_user(), file=sys.__stderr__, flush=True)
