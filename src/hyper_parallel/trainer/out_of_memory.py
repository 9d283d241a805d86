"""Which settings would help a run that is out of memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hyper_parallel.config import RunConfig
from hyper_parallel.errors import RunError
from hyper_parallel.platform import get_platform

_ON_THE_HOST = re.compile(r"(can't|cannot) allocate memory", re.IGNORECASE)
_ON_A_DEVICE = re.compile(r"out of memory", re.IGNORECASE)


@contextmanager
def explaining_out_of_memory(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        said = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or _ON_THE_HOST.search(said):
            advice = host_memory_advice(config)
        elif isinstance(error, torch.OutOfMemoryError) or _ON_A_DEVICE.search(said):
            advice = _advice(_device_remedies(config))
        else:
            raise
        raise RunError(f"Rank {get_platform().get_rank()} is out of memory. {advice}\n{said}".rstrip()) from None


def host_memory_advice(config: RunConfig) -> str:
    if not get_platform().is_accelerator:
        return _advice(_device_remedies(config))
    parked = [f"memory.{key}=none" for key in ("swap", "offload") if getattr(config.memory, key) != "none"]
    return _advice([*parked, "more host memory, which also holds a copy of the weights and optimizer for saving"])


def _device_remedies(config: RunConfig) -> list[str]:
    """The cheapest first."""
    train, memory, parallel = config.train, config.memory, config.parallel
    has_host = get_platform().is_accelerator
    remedies = {
        f"train.micro_batch={train.micro_batch // 2} with the same train.global_batch": train.micro_batch > 1,
        "memory.loss=chunked": memory.loss != "chunked",
        "parallel.zero=3": parallel.zero != 3,
        "parallel.dp_replicate=1": parallel.dp_replicate > 1,
        "parallel.sp=true": parallel.tp > 1 and not parallel.sp,
        "memory.recompute=full": memory.recompute != "full",
        "train.precision=bf16-mixed": has_host and train.precision == "fp32",
        "memory.swap=blocks": has_host and memory.swap == "none",
        "memory.offload=optimizer": has_host and memory.offload == "none" and config.optimizer.name != "sgd",
        "a higher parallel.cp or parallel.tp on more devices": has_host,
        f"a data.seq_len below {config.data.seq_len}": True,
        "model.lora": config.model.lora is None,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def _advice(remedies: list[str]) -> str:
    return f"These would help: {'; '.join(remedies)}."
