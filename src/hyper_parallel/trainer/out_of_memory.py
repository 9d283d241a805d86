"""What a run that is out of memory had, what it was expected to need, and which settings would help."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from hyper_parallel.config import RunConfig
from hyper_parallel.errors import HyperParallelError, RunError
from hyper_parallel.launch.remedies import Change, host_memory_advice, lighter_settings, listed, other_remedies, typed
from hyper_parallel.objectives import Objective
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background
from hyper_parallel.trainer.auto import peak_estimator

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


@dataclass
class Expectation:
    """The run updates it as it settles what `auto` stands for."""

    config: RunConfig
    objective: Objective | None = None
    peaks_gib: Sequence[float] = ()
    """The estimate for each rank of a pipeline."""


@contextmanager
def explaining_out_of_memory(expectation: Expectation) -> Iterator[None]:
    platform = get_platform()
    try:
        yield
    except HyperParallelError:
        raise
    except (RuntimeError, MemoryError, OSError) as error:
        is_host = isinstance(error, MemoryError) or bool(_ON_THE_HOST.search(str(error)))
        if not (is_host or isinstance(error, torch.OutOfMemoryError) or _ON_A_DEVICE.search(str(error))):
            raise
        free, total = _device_memory()
        if is_host and platform.is_accelerator:
            account = f"Its host has no more. {host_memory_advice(expectation.config)}"
        elif _PERHAPS_PINNED in str(error) and free > _NOTABLE_SHARE * total:
            account = f"Its device has room, so its host can pin no more. {host_memory_advice(expectation.config)}"
        else:
            account = _account(expectation, str(error), _state_of_device(free, total) if total else "")
        said = next((line for line in str(error).splitlines() if _ON_A_DEVICE.search(line)), str(error))
        raise RunError(f"Rank {platform.get_rank()} is out of memory. {account}\n{said}".rstrip()) from None


def _account(expectation: Expectation, message: str, state_of_device: str) -> str:
    platform, config, peaks = get_platform(), expectation.config, expectation.peaks_gib
    reached_gib = platform.peak_memory_bytes() / _GIB
    facts = f"It had reached {reached_gib:.3g} GiB"
    if request := _REQUEST.search(message):
        facts += f", and asked for {request[1]} more"
    if peaks:
        facts += f". The estimate was {peaks[platform.get_rank() * len(peaks) // platform.get_world_size()]:.3g} GiB."
    else:
        facts += ". There was no estimate."
    facts += state_of_device

    changes, priced = lighter_settings(config), list[tuple[Change, float]]()
    if _PERHAPS_PINNED in message:
        facts += " CUDA says the same when the host can pin no more, so look at the host's memory too."
        changes = [change for change in changes if _PARKING.isdisjoint(change)]
    if peaks:  # the estimate was too low or was not heeded, so aim below both figures
        target_gib = _SAFE_SHARE * min(reached_gib, max(peaks))
        pricing = in_background(lambda: _price(expectation, changes, target_gib, priced))
        wait([pricing], min(_PRICING_S, config.parallel.timeout_s / 2))
    if not priced:
        return f"{facts}\n{listed([*map(typed, changes), *other_remedies(config)])}"
    best, peak_gib = priced[-1]
    others = [typed(change) for change in changes if not change.items() <= best.items()]
    advice = f"Set {typed(best)}, for which the estimate is {peak_gib:.3g} GiB."
    return f"{facts}\n{advice} If that is not enough: {'; '.join([*others, *other_remedies(config)])}."


def _device_memory() -> tuple[int, int]:
    """Its free and total bytes, or zeros."""
    with suppress(RuntimeError):  # the driver may need memory to answer
        if get_platform().is_accelerator:
            return torch.get_device_module(get_platform().device_type).mem_get_info()
    return 0, 0


def _state_of_device(free: int, total: int) -> str:
    module = torch.get_device_module(get_platform().device_type)
    reserved = module.memory_reserved()
    text = f" The device has {total / _GIB:.3g} GiB."
    if (foreign := total - free - reserved) > _NOTABLE_SHARE * total:
        text += f" Of that, {foreign / _GIB:.3g} GiB is held outside torch, so look for another process on it."
    is_expandable = any("expandable_segments:True" in value for key, value in os.environ.items() if "ALLOC_CONF" in key)
    if (idle := reserved - module.max_memory_allocated()) > _NOTABLE_SHARE * total and not is_expandable:
        text += (
            f" {idle / _GIB:.3g} GiB is lost in fragments, which PYTORCH_ALLOC_CONF=expandable_segments:True avoids."
        )
    return text


def _price(
    expectation: Expectation, changes: list[Change], target_gib: float, priced: list[tuple[Change, float]]
) -> None:
    """Add up the changes that lower the estimate, until it is below the target. `priced` gets each sum."""
    with suppress(Exception):  # the host may be out of memory too
        peak_with = peak_estimator(expectation.config, expectation.objective)
        peak_gib, chosen = peak_with({}), Change()
        for change in changes:
            with suppress(HyperParallelError):
                lower_gib = peak_with(chosen | change)
                if lower_gib < (1 - _NOTABLE_SHARE / 2) * peak_gib:
                    peak_gib, chosen = lower_gib, chosen | change
                    priced.append((chosen, peak_gib))
            if chosen and peak_gib < target_gib:
                return
