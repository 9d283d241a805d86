"""Write a checkpoint as a Hugging Face folder or adapter, in one process."""

import argparse

from hyper_parallel.cli.arguments import keyword, location
from hyper_parallel.launch.collector import without_collector
from hyper_parallel.launch.messages import say, show_messages

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=location,
        metavar="CHECKPOINT",
        help="a step-N folder, a run for its newest, or an adapter to merge",
    )
    parser.add_argument("folder", type=location, metavar="DIR", help="the folder to make")
    parser.add_argument(
        "--dtype",
        type=keyword(_DTYPES),
        choices=_DTYPES,
        help="the weights' type (default: the run's output.export_dtype)",
    )
    parser.add_argument("--merge", action="store_true", help="add an adapter to its base, and write a plain model")
    parser.add_argument(
        "--base", metavar="MODEL", help="where the model that the run started from is now, if it has moved"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code that came with the model")


def run(arguments: argparse.Namespace) -> int:
    with without_collector():
        import torch

        from hyper_parallel.checkpoint.export_saved import export_checkpoint

    show_messages(rank=0)
    checkpoint = export_checkpoint(
        arguments.checkpoint,
        arguments.folder,
        dtype=getattr(torch, _DTYPES[arguments.dtype]) if arguments.dtype else None,
        merge=arguments.merge,
        base=arguments.base,
        trust_remote_code=arguments.trust_remote_code,
    )
    say(f"{checkpoint} is exported to {arguments.folder}.")
    return 0
