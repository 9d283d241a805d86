"""Ranks that `srun` started."""

import re
from collections.abc import Mapping

_INTERACTIVE_STEP = "4294967290"  # the shell of `salloc`, which is one process however many tasks the job has


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set for this task, or nothing if it is not one of several."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1")
    step = environment.get("SLURM_STEP_ID")
    # A batch script has a task number too, but no step.
    is_task = step != _INTERACTIVE_STEP and (step is not None or "MASTER_ADDR" in environment)
    if "SLURM_PROCID" not in environment or int(tasks) == 1 or not is_task:
        return {}
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "127.0.0.1")
    job_and_step = int(environment.get("SLURM_JOB_ID", 0)) * 31 + int(step or 0)
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_host(nodes),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(20000 + job_and_step % 10000),
    } | _tasks_on_this_node(environment)


def _tasks_on_this_node(environment: Mapping[str, str]) -> dict[str, str]:
    """Slurm writes two nodes of 8 tasks and one of 4 as `8(x2),4`."""
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    tasks = [count for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(nodes or 1))]
    node = int(environment.get("SLURM_NODEID", 0))
    return {"LOCAL_WORLD_SIZE": tasks[node]} if node < len(tasks) else {}


def _first_host(nodes: str) -> str:
    """`gpu[03-07,11],cpu1` starts with `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
