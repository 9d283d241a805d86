"""Comparing a fast kernel with its plain twin before its first use, and agreeing on the verdict between ranks."""

import logging
import os
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from torch.distributed import ProcessGroup

from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.core.kernels.comparison import Comparison
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background

logger = logging.getLogger(__name__)

SWITCH = "HYPER_PARALLEL_DISABLE_KERNELS"
"""Names, with commas. It is for a kernel that hangs or ends the process, which no check survives."""

_LONGEST_REASON = 400


@dataclass(frozen=True)
class KernelVerdict:
    name: str
    case: str
    """The types and sizes that it holds for. A kernel is often compiled anew for each."""
    outcome: Literal["passed", "failed", "unavailable", "disabled"]
    reason: str
    rank: int
    """Where it was found."""

    @property
    def ok(self) -> bool:
        return self.outcome != "failed"

    def __str__(self) -> str:
        case, place = f" ({self.case})" if self.case else "", "" if self.ok else f" on rank {self.rank}"
        return f"{self.name}{case} {self.outcome}{place}: {self.reason}"


_verdicts: defaultdict[torch.device, dict[tuple[str, str], KernelVerdict]] = defaultdict(dict)
_announced: set[str] = set()


@dataclass(frozen=True)
class FastKernel:
    name: str
    obstacle: Callable[[torch.device], str | None]
    """Why a CUDA device cannot run it."""
    compare: Callable[[torch.device, Any], Iterable[Comparison]]
    """Runs the kernel and its twin on a case."""

    def runs_on(self, device: torch.device, case: Any = "") -> bool:
        """Only the first call for a case checks it, and waits for the device. No other rank takes part."""
        if device.type != "cuda":
            return False
        verdict = _verdicts[device].get((self.name, str(case)))
        if verdict is None:
            verdict = self.check(device, case)
            _announce(verdict, "This rank falls")
        return verdict.outcome == "passed"

    def has_passed_on(self, device: torch.device) -> bool:
        """For some case, and failed for none."""
        return {verdict.outcome for verdict in _verdicts[device].values() if verdict.name == self.name} == {"passed"}

    def check(self, device: torch.device, case: Any = "") -> KernelVerdict:
        key = self.name, str(case)
        if key not in _verdicts[device]:
            _verdicts[device][key] = KernelVerdict(*key, *self._judge(device, case), get_platform().get_rank())
        return _verdicts[device][key]

    def _judge(self, device: torch.device, case: Any) -> tuple[Any, str]:
        if self.name in disabled_names():
            return "disabled", f"{SWITCH} names it"
        if obstacle := self.obstacle(device) if device.type == "cuda" else "it needs a CUDA device":
            return "unavailable", obstacle
        # A new thread has none of the caller's autocast, grad mode, dispatch modes or hooks on saved tensors.
        return in_background(lambda: self._compared(device, case), f"check_{self.name}", daemon=False).result()

    def _compared(self, device: torch.device, case: Any) -> tuple[Any, str]:
        largest = 0.0
        try:
            torch.cuda.set_device(device)
            for each in self.compare(device, case):
                if not (error := each.error()) <= each.tolerance:  # or NaN
                    return "failed", f"its {each.what} is off by {error:.2g}, where {each.tolerance:g} is allowed"
                largest = max(largest, error)
        except Exception as error:
            return "failed", textwrap.shorten(f"it raised {type(error).__name__}: {error}", _LONGEST_REASON)
        return "passed", f"it is within {largest:.2g} of its twin"


Case = tuple[FastKernel, Any]


def disabled_names() -> set[str]:
    return set(os.environ.get(SWITCH, "").replace(",", " ").split())


@contextmanager
def leaving_no_verdicts() -> Iterator[None]:
    """For a model that only stands in for another: what fails at its sizes must not cost the other one a kernel."""
    device, sdpa = get_platform().device, torch.backends.cuda
    known, announced = dict(_verdicts[device]), set(_announced)
    has_flash, has_efficient = sdpa.flash_sdp_enabled(), sdpa.mem_efficient_sdp_enabled()
    try:
        yield
    finally:
        _verdicts[device] = known
        _announced.intersection_update(announced)
        sdpa.enable_flash_sdp(has_flash)
        sdpa.enable_mem_efficient_sdp(has_efficient)


def check_together(cases: Sequence[Case], device: torch.device, groups: Sequence[ProcessGroup]) -> list[KernelVerdict]:
    """Every rank of `groups` calls it, each with the cases that it needs. What one has rejected so far, all reject."""
    for kernel, case in cases:
        kernel.check(device, case)
    known = _verdicts[device]
    for group in groups:
        found = defaultdict(list)
        for of_rank in gather_json([asdict(verdict) for verdict in known.values()], group):
            for fields in of_rank:
                found[fields["name"], fields["case"]].append(KernelVerdict(**fields))
        known |= {key: rejection for key, verdicts in found.items() if (rejection := _rejection(verdicts))}
    if all(group.rank() == 0 for group in groups):
        for verdict in known.values():
            _announce(verdict, "All ranks fall" if groups else "This rank falls")
    return [known[kernel.name, str(case)] for kernel, case in cases]


def _rejection(verdicts: list[KernelVerdict]) -> KernelVerdict | None:
    """A kernel that only some ranks have is rejected too: replicas that round differently would drift apart."""
    others = sorted((each for each in verdicts if each.outcome != "passed"), key=lambda each: each.ok)
    if others and (not others[0].ok or len(others) < len(verdicts)):
        return replace(others[0], outcome="failed")
    return None


def _announce(verdict: KernelVerdict, who: str) -> None:
    if not verdict.ok and (message := f"The kernel {verdict}. {who} back to a slower one.") not in _announced:
        _announced.add(message)
        logger.warning("%s", message)
