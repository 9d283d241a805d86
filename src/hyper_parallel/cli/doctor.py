"""Check this machine's devices, limits, kernels and links, with real steps. Also under torchrun or srun."""

import argparse
import sys

import yaml

from hyper_parallel.cli.arguments import (
    add_json_argument,
    add_nproc_argument,
    check_writable,
    location,
    positive_integer,
)
from hyper_parallel.cli.files import write_output
from hyper_parallel.cli.output import print_json
from hyper_parallel.doctor.supervisor import examine
from hyper_parallel.launch.messages import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_nproc_argument(parser, default="one for each device, or 2 on the CPU")
    parser.add_argument(
        "--device-file", type=location, metavar="FILE", help="write what was measured, for `estimate --device FILE`"
    )
    parser.add_argument(
        "--timeout", type=positive_integer, default=120, metavar="S", help="seconds for one check (default: 120)"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    check_writable("--device-file", arguments.device_file)
    if sys.stderr.isatty():
        say("Checking. This takes a minute or so.", sys.stderr)
    report = examine(arguments.nproc, arguments.timeout)
    if report is None:  # the first rank's exit code is that of the checks
        return 0
    if arguments.json:
        print_json(report.to_dict())
    else:
        say(str(report), sys.stdout)
    if arguments.device_file and report.device:
        write_output("--device-file", arguments.device_file, yaml.safe_dump(report.device, sort_keys=False))
    elif arguments.device_file:
        say(f"warning: No speed was measured, so {arguments.device_file} was not written.", sys.stderr)
    return 0 if report.ok else 1
