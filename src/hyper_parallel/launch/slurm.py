"""What Slurm's variables say of a job: its ranks, and where it asks for something that cannot work well."""

import os
import re
from collections.abc import Iterator, Mapping

from hyper_parallel.errors import ConfigError

_INTERACTIVE_STEP = "4294967290"  # the shell of `salloc`, which is one process however many tasks the job has
_BINDING_OPTIONS = {
    "SLURM_GPUS_PER_TASK": "--gpus-per-task",
    "SLURM_NTASKS_PER_GPU": "--ntasks-per-gpu",
    "SLURM_GPU_BIND": "--gpu-bind",
}
ENOUGH_CPUS = 4  # beside an accelerator: for the threads of forward, of backward, of NCCL and of the data


def as_in_salloc(environment: Mapping[str, str]) -> dict[str, str]:
    """What to set for a command typed into the shell of `srun --pty`, whose other tasks do not run it.

    Steps that start from that shell inherit its variables, but not its terminal. And only a shell that is typed into
    gives each command a process group of its own, so `srun --pty COMMAND` stays a task.
    """
    if "SLURM_PTY_PORT" not in environment or os.getpgrp() == os.getsid(0):
        return {}
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return {}
    return {"SLURM_STEP_ID": _INTERACTIVE_STEP}


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set for this task, or nothing if it is not one of several."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1")
    step = environment.get("SLURM_STEP_ID")
    # A container may be handed only a few of the variables, and no step.
    is_task = step != _INTERACTIVE_STEP and (step is not None or "MASTER_ADDR" in environment)
    if "SLURM_PROCID" not in environment or int(tasks) == 1 or not is_task or _is_batch_script(environment):
        return {}
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "127.0.0.1")
    job_and_step = int(environment.get("SLURM_JOB_ID", 0)) * 31 + int(step or 0)
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_host(nodes),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(20000 + job_and_step % 10000),
    } | ({"LOCAL_WORLD_SIZE": str(here)} if (here := _tasks_on_this_host(environment)) else {})


def has_one_task_on_each_host(environment: Mapping[str, str]) -> bool:
    return set(_tasks_by_host(environment)) == {1}


def unused_hosts(environment: Mapping[str, str]) -> str | None:
    """What to tell a batch script of several hosts that starts ranks by itself."""
    hosts = int(environment.get("SLURM_JOB_NUM_NODES", 1))
    if hosts == 1 or not _is_batch_script(environment):
        return None
    return f"This job has {hosts} hosts, but a batch script runs only on the first. Put srun before the command."


def check_device_binding(environment: Mapping[str, str], visible: int) -> None:
    """NCCL opens its neighbours' devices, and fails late and obscurely where Slurm has fenced them off."""
    if environment.get("SLURM_STEP_ID", _INTERACTIVE_STEP) == _INTERACTIVE_STEP:  # it fences only the tasks of srun
        return
    tasks, each = _tasks_on_this_host(environment), environment.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2]
    options = [option for variable, option in _BINDING_OPTIONS.items() if variable in environment]
    options += ["--tres-per-task"] * ("gpu" in environment.get("SLURM_TRES_PER_TASK", ""))
    if options and tasks > 1 and visible < tasks * int(each):
        raise ConfigError(
            f"With {options[0]}, Slurm shows a task only {visible} of its host's devices, and NCCL often cannot reach "
            f"the others. Replace it with --gpus-per-node={tasks}."
        )


def waste(environment: Mapping[str, str], ranks: int, devices: int) -> Iterator[str]:
    """Warnings for a host that has these numbers of `ranks` and accelerators."""
    if 1 < ranks < devices and ranks == _tasks_on_this_host(environment) and "RANK" in environment:
        yield (
            f"srun started {ranks} tasks on a host with {devices} devices, so {devices - ranks} stay idle. "
            f"Give Slurm --ntasks-per-node={devices}, or 1."
        )
    cpus = int(environment.get("SLURM_CPUS_ON_NODE", 0))
    if devices and 0 < cpus < ranks * ENOUGH_CPUS:
        yield (
            f"Slurm gave this host's ranks {cpus / ranks:g} CPUs each, too few to keep a device busy. Ask for at least "
            f"{ENOUGH_CPUS} a rank with --cpus-per-task, and give that to srun as well as to sbatch."
        )


def _is_batch_script(environment: Mapping[str, str]) -> bool:
    """It has a task's number too, but no step. The steps that it starts inherit its `ENVIRONMENT`."""
    return environment.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environment


def _tasks_by_host(environment: Mapping[str, str]) -> list[int]:
    """Slurm writes two hosts of 8 tasks and one of 4 as `8(x2),4`."""
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    return [int(count) for count, hosts in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(hosts or 1))]


def _tasks_on_this_host(environment: Mapping[str, str]) -> int:
    """0 if Slurm does not say."""
    tasks, host = _tasks_by_host(environment), int(environment.get("SLURM_NODEID", 0))
    return tasks[host] if host < len(tasks) else 0


def _first_host(nodes: str) -> str:
    """`gpu[03-07,11],cpu1` starts with `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
