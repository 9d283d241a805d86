"""The ranks' side: each check on all of them, with its result in the journal before the next begins."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.doctor.check import Check, Finding
from hyper_parallel.doctor.devices import device_check, speed_check
from hyper_parallel.doctor.kernels import kernel_checks
from hyper_parallel.doctor.limits import limit_checks
from hyper_parallel.doctor.links import link_checks
from hyper_parallel.doctor.report import Report, without_secrets
from hyper_parallel.doctor.software import software_checks
from hyper_parallel.doctor.steps import step_checks
from hyper_parallel.doctor.survey import Survey
from hyper_parallel.errors import RunError
from hyper_parallel.launch.hangs import name_ranks

_PATIENCE_S = 15  # of a rank whose check has raised, for the others to end theirs
_MOST_LINES = 6


def examine(config: RunConfig) -> None:
    """Call on every rank. `output.dir` gets the journals."""
    survey = Survey()
    checks = [
        *software_checks(),
        device_check(survey),
        *limit_checks(survey),
        *kernel_checks(),
        speed_check(survey),
        *link_checks(survey),
        *step_checks(config),
    ]
    run_checks(checks, survey, Path(config.output.dir, f"{dist.get_rank()}.json"), config.parallel.timeout_s)


def run_checks(checks: Sequence[Check], survey: Survey, journal: Path, timeout_s: float) -> None:
    report = Report(unfinished={check.name: check.remedy for check in checks})
    report.save(journal)
    # Apart from the checks' own groups, where a rank that has raised is out of step.
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))
    for check in checks:
        findings = [Finding(*each) for each in gather_json(_finding(check, group), group)]
        ok = all(each.ok for each in findings)
        has_remedy = not ok or any(each.is_warning for each in findings)
        report.add(check.name, ok, _merged(findings), check.remedy if has_remedy else None)
        report.device = survey.device_file()
        report.save(journal)
    dist.destroy_process_group(group)


def _finding(check: Check, group: ProcessGroup) -> Finding:
    """It returns once all ranks have one, and ends them if the others wait for this one inside the check."""
    try:
        finding, has_raised = check.run(), False
    except Exception as error:
        finding, has_raised = Finding(f"{type(error).__name__}: {error}".strip(), ok=False), True
    finding = finding._replace(detail=without_secrets(finding.detail))
    arrival = dist.all_reduce(torch.zeros(1, device="cpu"), group=group, async_op=True)
    assert arrival is not None
    if not has_raised:
        arrival.wait()
        return finding
    try:
        arrival.wait(timedelta(seconds=_PATIENCE_S))
    except RuntimeError:
        raise RunError(f"Rank {dist.get_rank()}: {finding.detail}") from None
    return finding


def _merged(findings: Sequence[Finding]) -> str:
    """A line for each different finding, the worst first."""
    ranks = defaultdict(list)
    for rank, finding in enumerate(findings):
        if finding.detail:
            ranks[finding].append(rank)
    if len(set(findings)) == 1:
        return findings[0].detail
    worst_first = sorted(ranks, key=lambda finding: (finding.ok, not finding.is_warning))
    lines = [f"{name_ranks(ranks[finding])}: {finding.detail}" for finding in worst_first[:_MOST_LINES]]
    left = sum(len(ranks[finding]) for finding in worst_first[_MOST_LINES:])
    return "\n".join(lines + [f"And {left} more ranks."] * bool(left))
