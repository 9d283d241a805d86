"""Train a model on local ranks, or on those that torchrun or srun started."""

import argparse

from hyper_parallel.cli.arguments import add_config_arguments, add_nproc_argument, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_nproc_argument(parser, default="one for each device")


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    from hyper_parallel.trainer.launch import launch

    launch("hyper_parallel.trainer.run:train", config, arguments.nproc)
    return 0
