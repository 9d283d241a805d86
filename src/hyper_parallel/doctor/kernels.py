"""Each fast kernel against its plain twin."""

from functools import partial
from typing import Any

from hyper_parallel.core.communication.collectives import all_ranks
from hyper_parallel.core.kernels import USUAL_CASES, check_kernels
from hyper_parallel.core.kernels.verdicts import SWITCH, FastKernel
from hyper_parallel.doctor.check import Check, Finding
from hyper_parallel.platform import get_platform


def kernel_checks() -> list[Check]:
    if not get_platform().is_accelerator:
        finding = Finding(f"CPU ranks use none of the {len(USUAL_CASES)} fast ones.")
        return [Check("kernels", lambda: finding, "No kernel ran, so see what else ended or stopped the rank.")]
    return [
        Check(
            f"kernel {kernel.name}",
            partial(_compare, kernel, case),
            "Runs fall back to a slower kernel by themselves. For this one, reinstall its package to suit this torch "
            f"and driver; Triton also needs a C compiler. If it hangs or crashes, set {SWITCH}={kernel.name}.",
        )
        for kernel, case in USUAL_CASES
    ]


def _compare(kernel: FastKernel, case: Any) -> Finding:
    (verdict,) = check_kernels(all_ranks(), [(kernel, case)])
    place = "" if verdict.ok else f" on rank {verdict.rank}"
    return Finding(f"{verdict.outcome.capitalize()}{place}: {verdict.reason}.", verdict.ok)
