"""Running the checks in another process, so that the report outlives a crash or a hang, even one inside a driver."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from hyper_parallel.doctor.report import Report, without_secrets
from hyper_parallel.errors import RunError
from hyper_parallel.launch.messages import say
from hyper_parallel.launch.slurm import as_in_salloc

BEFORE_THE_RANKS = "start"
"""The stem of the journal that is written before the rendezvous. Each rank's has its number."""

_GRACE_S = 20  # the ranks' own account of a hang says more, so it gets to come first
_LINGER_S = 15  # a launcher ends all ranks once one has failed, and the first has yet to report
_LINES_QUOTED = 20
_NATIVE_FRAME = re.compile(r"frame #\d+: ")
_NO_START = (
    "Mend what the error names. On several hosts, start the same command on each, with a MASTER_ADDR and MASTER_PORT "
    "that all can reach (docs/clusters.md). If the start is just slow, raise --timeout."
)


def examine(nproc: int | None, timeout_s: float) -> Report | None:
    """The report, unless a launcher started this process and it is another's to give. Then it raises if it failed."""
    with tempfile.TemporaryDirectory(prefix="hyper-parallel-") as scratch:
        folder = Path(scratch)
        ending = _run(folder, nproc, timeout_s)
        said = without_secrets((folder / "log").read_text(errors="replace")).strip()
        if said and os.environ.get("NCCL_DEBUG"):
            say(said, sys.stderr)
        failure = ending and _account(ending, said)
        first = min((path for path in folder.glob("*.json") if path.stem.isdecimal()), default=None)
        if first and first.stem != "0":
            if failure:
                say(f"error: Rank {first.stem}: {failure}", sys.stderr)  # at once, since the launcher may not wait
                time.sleep(_LINGER_S)
                raise RunError(f"Rank {first.stem} did not finish its checks. The first rank has the report.")
            return None
        journal = first or folder / f"{BEFORE_THE_RANKS}.json"
        report = Report.load(journal) if journal.exists() else Report()
    if failure:
        name, remedy = next(iter(report.unfinished.items()), ("shutdown" if first else "rendezvous", _NO_START))
        report.add(name, False, failure, remedy)
        if report.unfinished:
            report.add("the rest", False, f"Not run: {', '.join(report.unfinished)}.", f"Mend {name} first.")
    return report


def _run(folder: Path, nproc: int | None, timeout_s: float) -> str | None:
    """How it ended, if the checks did not come to their end."""
    command = [sys.executable, "-m", "hyper_parallel.doctor.launcher", str(folder), str(nproc or 0), str(timeout_s)]
    log, earlier = folder / "log", signal.signal(signal.SIGTERM, signal.default_int_handler)
    # It loses the terminal by which `as_in_salloc` tells. A crash would lose what NCCL had left in a buffer.
    environment = os.environ | as_in_salloc(os.environ) | {"PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:  # whatever libraries print may hold a secret
        child = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        ending = _wait(child, folder, timeout_s)
    except KeyboardInterrupt:
        ending = "It was stopped by a signal."
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        signal.signal(signal.SIGTERM, earlier)
    return ending


def _account(ending: str, said: str) -> str:
    """Our own error if there is one, and the last words of libraries: a crash leaves its cause only there."""
    before, is_ours, cause = f"\n{said}".rpartition("\nerror: ")
    heading, *lines = (cause if is_ours else ending).splitlines()
    last_words = [line for line in (before if is_ours else said).splitlines() if line and not _NATIVE_FRAME.match(line)]
    return "\n".join([heading, *lines[-_LINES_QUOTED:], *last_words[-_LINES_QUOTED:]])


def _wait(child: subprocess.Popen[bytes], folder: Path, timeout_s: float) -> str | None:
    seen, since = None, 0.0
    while child.poll() is None:
        if (progress := [path.stat().st_mtime_ns for path in folder.glob("*.json")]) != seen:
            seen, since = progress, time.monotonic()
        if time.monotonic() - since > timeout_s + _GRACE_S:
            return f"It did not end within --timeout {timeout_s:g}."
        time.sleep(0.1)
    if child.returncode < 0:
        return f"Its process was killed by {signal.Signals(-child.returncode).name}."
    return f"Its process exited with {child.returncode}." if child.returncode else None
