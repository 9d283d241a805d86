"""What the host and the scheduler allow a rank."""

from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from hyper_parallel import host
from hyper_parallel.auto_parallel.sapp_nd.time.network import host_link_s
from hyper_parallel.doctor.check import Check, Finding, gib
from hyper_parallel.doctor.survey import Survey, largest_buffer, seconds_of
from hyper_parallel.launch.slurm import ENOUGH_CPUS
from hyper_parallel.platform import get_platform

_FILES_ALONE, _FILES_FOR_EACH_RANK = 256, 4  # a gloo group keeps a socket for each peer
_SHARED_FOR_EACH_RANK = 2**27
_LEAST_LOCKED = _LEAST_MEMORY = 2**30
_INFINIBAND = Path("/dev/infiniband")


def limit_checks(survey: Survey) -> list[Check]:
    return [
        Check(
            "open files",
            _open_files,
            "Raise `ulimit -Hn`, in /etc/security/limits.conf or with docker's --ulimit nofile=65536. "
            "Slurm hands down the login node's limit, unless it is given --propagate=NONE.",
        ),
        Check(
            "/dev/shm",
            partial(_shared_memory, survey),
            "Empty /dev/shm, or enlarge it: docker's --shm-size=16g, or an emptyDir with medium Memory in Kubernetes.",
        ),
        Check(
            "pinned memory",
            partial(_pinned_memory, survey),
            "Set `ulimit -l unlimited`, or docker's --ulimit memlock=-1, and leave the job more host memory.",
        ),
        Check("host memory", partial(_host_memory, survey), "Ask for more: Slurm's --mem=0 takes all of a host's."),
        Check(
            "CPUs a rank", _cpus, "Ask for more with Slurm's --cpus-per-task or docker's --cpus, or use fewer ranks."
        ),
    ]


def _open_files() -> Finding:
    limit, needed = host.open_files_limit(), _FILES_ALONE + _FILES_FOR_EACH_RANK * dist.get_world_size()
    if limit is None:
        return Finding("No limit.")
    return Finding(f"The limit is {limit:,}, and a rank needs about {needed:,}.", ok=limit >= needed)


def _shared_memory(survey: Survey) -> Finding:
    free, needed = host.free_shared_memory(), _SHARED_FOR_EACH_RANK * survey.ranks_here
    if free is None:
        return Finding("This system has none.")
    if free >= needed or survey.ranks_here == 1:
        return Finding(f"{free / 2**30:,.1f} GiB free.")
    # NCCL fails without it, where CPU ranks only take a slower way.
    detail = f"{gib(free)} free, and {survey.ranks_here} ranks want {gib(needed)}."
    return Finding(detail, ok=not get_platform().is_accelerator, is_warning=True)


def _pinned_memory(survey: Survey) -> Finding:
    platform, limit = get_platform(), host.locked_memory_limit()
    locked = f"`ulimit -l` is {'unlimited' if limit is None else f'{limit / 2**20:,.0f} MiB'}"
    if not platform.is_accelerator:
        return Finding(f"CPU ranks need none. {locked}.")
    sent = torch.arange(largest_buffer() // 4, dtype=torch.int32, device="cpu").pin_memory()
    there = torch.empty_like(sent, device=platform.device)
    seconds = seconds_of(lambda: there.copy_(sent, non_blocking=True))
    if not there.cpu().equal(sent):
        return Finding("A copy to the device and back has changed its values.", ok=False)
    device = survey.device()
    survey.measured["host_link_gb_s"] = device.host_link_gb_s * host_link_s(device, sent.nbytes) / seconds
    detail = f"{sent.nbytes / seconds / 1e9:.2g} GB/s to the device. {locked}"
    if len(survey.hosts) > 1 and _INFINIBAND.exists() and limit is not None and limit < _LEAST_LOCKED:
        return Finding(f"{detail}, which is too little for InfiniBand's buffers.", ok=False)
    return Finding(f"{detail}.")


def _host_memory(survey: Survey) -> Finding:
    share = host.memory_limit() / survey.ranks_here
    return Finding(f"{gib(share)} for each rank.", is_warning=share < _LEAST_MEMORY)


def _cpus() -> Finding:
    cpus, wanted = host.cpus_per_rank(), ENOUGH_CPUS if get_platform().is_accelerator else 1
    if cpus >= wanted:
        return Finding(f"{cpus:.3g}.")
    return Finding(f"{cpus:.3g}, and with fewer than {wanted} a step waits for them.", is_warning=True)
