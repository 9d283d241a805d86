"""The `hyper-parallel` command. Nothing here imports torch until a command has a valid config."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from hyper_parallel.cli import codegen, doctor, estimate, export, plan, prepare, search, train, verify
from hyper_parallel.errors import HyperParallelError
from hyper_parallel.launch.messages import say

_COMMANDS = {
    "train": train,
    "prepare": prepare,
    "plan": plan,
    "estimate": estimate,
    "search": search,
    "verify": verify,
    "doctor": doctor,
    "codegen": codegen,
    "export": export,
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("hyper-parallel", description="Train a stock Hugging Face model on many devices.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('hyper-parallel')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))

    argv = list(sys.argv[1:] if argv is None else argv)
    name = argv[0] if argv and argv[0] in _COMMANDS else parser.parse_args(argv).command
    arguments = commands.choices[name].parse_intermixed_args(argv[1:])  # overrides may stand on both sides of options
    try:
        return _COMMANDS[name].run(arguments)
    except HyperParallelError as error:
        say(error.for_user(), sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
