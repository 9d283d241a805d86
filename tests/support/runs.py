"""Whole runs on tiny models."""

import json
import subprocess
import sys

import torch.distributed as dist

from hyper_parallel.config import load_config
from hyper_parallel.trainer.run import train
from tests.support.models import document

RECORDS = [document(5 + 3 * index % 11, 1 + index % 4, seed=index) for index in range(13)]


def write_records(path, records=RECORDS):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def settings(model, folder, *overrides):
    """Steps then take the records of `folder/train.jsonl` in their order."""
    return [
        f"model.path={model}",
        f"data.train={folder / 'train.jsonl'}",
        f"output.dir={folder / 'run'}",
        "data.shuffle=false",
        "data.packing=false",
        *overrides,
    ]


def train_with(overrides):
    train(load_config(None, overrides))
    dist.barrier()


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def command(*arguments):
    return [sys.executable, "-m", "hyper_parallel", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=200, **options)
