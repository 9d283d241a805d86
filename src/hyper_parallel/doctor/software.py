"""Whether all ranks run the same software, and with which settings."""

import os

import torch.distributed as dist

from hyper_parallel.core.communication.agreement import broadcast_json
from hyper_parallel.doctor.check import Check, Finding
from hyper_parallel.verify import machine


def software_checks() -> list[Check]:
    return [
        Check("versions", _versions, "Install the same environment on every host, or start all from one image."),
        Check("settings", _settings, "Unset CUDA_LAUNCH_BLOCKING: with it, the host waits for every kernel."),
    ]


def _versions() -> Finding:
    own = machine.versions()
    first = broadcast_json(own, dist.group.WORLD)
    differing = {name for name in {*own, *first} if own.get(name) != first.get(name)}
    return Finding(
        machine.in_words(own),
        ok=not differing & {"hyper-parallel", "torch", "transformers", "peft", "nccl"},
        is_warning=bool(differing),
    )


def _settings() -> Finding:
    listed = " ".join(f"{name}={value}" for name, value in machine.settings().items())
    return Finding(listed or "None.", is_warning=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1")
