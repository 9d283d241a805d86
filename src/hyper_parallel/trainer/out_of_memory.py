"""What a run that is out of memory had, what it was expected to need, and which settings would help."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel.config import RunConfig
from hyper_parallel.errors import HyperParallelError, RunError
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background

_ON_THE_HOST = re.compile(r"(can't|cannot) allocate memory", re.IGNORECASE)
_ON_A_DEVICE = re.compile(r"out of memory|CU\w+_STATUS_ALLOC_FAILED", re.IGNORECASE)  # NCCL says it in a later line
# torch's allocator raises OutOfMemoryError. This is the runtime's own word, for cudaHostAlloc as for the device.
_PERHAPS_PINNED = "CUDA error: out of memory"
_PARKING = {"memory.swap", "memory.offload"}
_REQUEST = re.compile(r"tried to allocate ([\d.]+ \w+)", re.IGNORECASE)
_GIB = 2**30
_PRICING_S = 20  # the other ranks wait meanwhile
_SAFE_SHARE = 0.85
_NOTABLE_SHARE = 0.1

Change = dict[str, Any]


@dataclass
class Expectation:
    """The run updates it as it settles what `auto` stands for."""

    config: RunConfig
    peaks_gib: Sequence[float] = ()
    """The estimate for each rank of a pipeline."""


@contextmanager
def explaining_out_of_memory(config: RunConfig) -> Iterator[Expectation]:
    expectation, platform = Expectation(config), get_platform()
    try:
        yield expectation
    except HyperParallelError:
        raise
    except (RuntimeError, MemoryError, OSError) as error:
        is_host = isinstance(error, MemoryError) or bool(_ON_THE_HOST.search(str(error)))
        if not (is_host or isinstance(error, torch.OutOfMemoryError) or _ON_A_DEVICE.search(str(error))):
            raise
        if is_host and platform.is_accelerator:
            account = f"Its host has no more. {host_memory_advice(expectation.config)}"
        elif _PERHAPS_PINNED in str(error) and _has_room_on_device():
            account = f"Its device has room, so its host can pin no more. {host_memory_advice(expectation.config)}"
        else:
            account = _account(expectation, str(error))
        said = next((line for line in str(error).splitlines() if _ON_A_DEVICE.search(line)), str(error))
        raise RunError(f"Rank {platform.get_rank()} is out of memory. {account}\n{said}".rstrip()) from None


def host_memory_advice(config: RunConfig) -> str:
    if not get_platform().is_accelerator:
        return _listed([*map(_typed, _changes(config)), *_other_remedies(config)])
    parked = [f"memory.{key}=none" for key in ("swap", "offload") if getattr(config.memory, key) != "none"]
    return _listed([*parked, "more host memory, which also holds a copy of the weights and optimizer for saving"])


def _account(expectation: Expectation, message: str) -> str:
    platform, config, peaks = get_platform(), expectation.config, expectation.peaks_gib
    reached_gib = platform.peak_memory_bytes() / _GIB
    facts = f"It had reached {reached_gib:.3g} GiB"
    if request := _REQUEST.search(message):
        facts += f", and asked for {request[1]} more"
    if peaks:
        facts += f". The estimate was {peaks[platform.get_rank() * len(peaks) // platform.get_world_size()]:.3g} GiB."
    else:
        facts += ". There was no estimate."
    with suppress(RuntimeError):  # the driver may need memory to answer
        facts += _state_of_device() if platform.is_accelerator else ""

    changes, priced = _changes(config), list[tuple[Change, float]]()
    if _PERHAPS_PINNED in message:
        facts += " CUDA says the same when the host can pin no more, so look at the host's memory too."
        changes = [change for change in changes if _PARKING.isdisjoint(change)]
    if peaks:  # the estimate was too low or was not heeded, so aim below both figures
        target_gib = _SAFE_SHARE * min(reached_gib, max(peaks))
        pricing = in_background(lambda: _price(config, changes, target_gib, priced))
        wait([pricing], min(_PRICING_S, config.parallel.timeout_s / 2))
    if not priced:
        return f"{facts}\n{_listed([*map(_typed, changes), *_other_remedies(config)])}"
    best, peak_gib = priced[-1]
    others = [_typed(change) for change in changes if not change.items() <= best.items()]
    advice = f"Set {_typed(best)}, for which the estimate is {peak_gib:.3g} GiB."
    return f"{facts}\n{advice} If that is not enough: {'; '.join([*others, *_other_remedies(config)])}."


def _has_room_on_device() -> bool:
    with suppress(RuntimeError):  # the driver may need memory to answer
        if get_platform().is_accelerator:
            free, total = torch.get_device_module(get_platform().device_type).mem_get_info()
            return free > _NOTABLE_SHARE * total
    return False


def _state_of_device() -> str:
    module = torch.get_device_module(get_platform().device_type)
    (free, total), reserved = module.mem_get_info(), module.memory_reserved()
    text = f" The device has {total / _GIB:.3g} GiB."
    if (foreign := total - free - reserved) > _NOTABLE_SHARE * total:
        text += f" Of that, {foreign / _GIB:.3g} GiB is held outside torch, so look for another process on it."
    is_expandable = any("expandable_segments:True" in value for key, value in os.environ.items() if "ALLOC_CONF" in key)
    if (idle := reserved - module.max_memory_allocated()) > _NOTABLE_SHARE * total and not is_expandable:
        text += (
            f" {idle / _GIB:.3g} GiB is lost in fragments, which PYTORCH_ALLOC_CONF=expandable_segments:True avoids."
        )
    return text


def _price(config: RunConfig, changes: list[Change], target_gib: float, priced: list[tuple[Change, float]]) -> None:
    """Add up the changes that lower the estimate, until it is below the target. `priced` gets each sum."""
    from hyper_parallel.trainer.auto import peak_estimator  # the launcher imports this module, but not transformers

    with suppress(Exception):  # the host may be out of memory too
        peak_with = peak_estimator(config)
        peak_gib, chosen = peak_with({}), Change()
        for change in changes:
            with suppress(HyperParallelError):
                lower_gib = peak_with(chosen | change)
                if lower_gib < (1 - _NOTABLE_SHARE / 2) * peak_gib:
                    peak_gib, chosen = lower_gib, chosen | change
                    priced.append((chosen, peak_gib))
            if chosen and peak_gib < target_gib:
                return


def _changes(config: RunConfig) -> list[Change]:
    """Those that leave the result as it is, so that the run can resume. The cheapest first."""
    train, memory, parallel = config.train, config.memory, config.parallel
    has_host = get_platform().is_accelerator
    batch = {} if train.global_batch == "auto" else {"train.global_batch": train.global_batch}
    changes: list[tuple[Change, bool]] = [
        ({"train.micro_batch": train.micro_batch // 2, **batch}, train.micro_batch > 1),
        ({"memory.loss": "chunked"}, memory.loss != "chunked"),
        ({"parallel.zero": 3}, parallel.zero != 3),
        ({"parallel.dp_replicate": 1, "parallel.dp_shard": "auto"}, parallel.dp_replicate > 1),
        ({"parallel.sp": True}, parallel.tp > 1 and not parallel.sp),
        ({"memory.recompute": "full"}, memory.recompute != "full"),
        ({"memory.swap": "blocks"}, has_host and memory.swap != "blocks"),
        ({"memory.offload": "optimizer"}, has_host and memory.offload == "none" and config.optimizer.name != "sgd"),
        ({"memory.offload": "all"}, has_host and memory.offload != "all"),
    ]
    return [change for change, applies in changes if applies]


def _other_remedies(config: RunConfig) -> list[str]:
    has_host = get_platform().is_accelerator
    remedies = {
        "train.precision=bf16-mixed": has_host and config.train.precision == "fp32",
        "a higher parallel.cp or parallel.tp on more devices": has_host,
        f"a data.seq_len below {config.data.seq_len}": True,
        "model.lora": config.model.lora is None,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def _typed(change: Change) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in change.items())


def _listed(remedies: list[str]) -> str:
    return f"These would help: {'; '.join(remedies)}."
