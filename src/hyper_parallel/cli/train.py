"""Train a model on local ranks, or on those that torchrun or srun started."""

import argparse

from hyper_parallel.cli.arguments import add_config_arguments, add_nproc_argument, read_config, whole_number
from hyper_parallel.launch.collector import without_collector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_nproc_argument(parser, default="one for each device")
    parser.add_argument(
        "--max-restarts",
        type=whole_number(0, 10**9),
        default=0,
        metavar="N",
        help="start the ranks again after a failure, up to N times, and resume (default: 0)",
    )


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    with without_collector():
        from hyper_parallel.launch.launcher import launch

    launch("hyper_parallel.trainer.run:train", config, arguments.nproc, arguments.max_restarts)
    return 0
