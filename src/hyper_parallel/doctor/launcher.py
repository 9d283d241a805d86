"""The process that the supervisor starts. It starts the ranks, or is one."""

import sys
from pathlib import Path

from hyper_parallel.config import load_config
from hyper_parallel.doctor.report import Report
from hyper_parallel.doctor.supervisor import BEFORE_THE_RANKS
from hyper_parallel.errors import HyperParallelError
from hyper_parallel.launch.launcher import has_launcher, launch
from hyper_parallel.launch.messages import say
from hyper_parallel.platform import get_platform
from hyper_parallel.verify import machine


def main(folder: str, nproc: str, timeout_s: str) -> int:
    report = Report()
    report.add("versions", True, machine.in_words(machine.versions()))
    report.save(Path(folder, f"{BEFORE_THE_RANKS}.json"))
    values = {"output.dir": folder, "parallel.timeout_s": float(timeout_s)}
    config = load_config(None, ["model.path=none"]).with_values(values)
    default = None if has_launcher() or get_platform().is_accelerator else 2
    try:
        launch("hyper_parallel.doctor.ranks:examine", config, int(nproc) or default)
    except HyperParallelError as error:
        say(f"error: {error}", sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
