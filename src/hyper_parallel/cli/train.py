"""Train a model on local ranks, or on those that torchrun or srun started."""

import argparse

from hyper_parallel.cli.arguments import add_config_arguments, positive_integer, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--nproc", type=positive_integer, metavar="N", help="ranks to start on this host (default: one for each device)"
    )


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    from hyper_parallel.trainer.launch import launch

    launch("hyper_parallel.trainer.run:train", config, arguments.nproc)
    return 0
