"""A gloo group keeps a socket for each peer, so a large world can use up a rank's open files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from hyper_parallel.trainer.run import train
from tests.support.forked import forked_ranks
from tests.support.runs import settings, write_records


def train_and_count(config):
    train(config)
    dist.barrier()
    sockets = [each for each in psutil.Process().net_connections() if each.status == "ESTABLISHED"]
    found = {"sockets": len(sockets), "files": psutil.Process().num_fds()}
    Path(config.output.dir, f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()


def test_two_groups_span_the_world_and_a_ring_watches_it(saved_models, tmp_path):
    write_records(tmp_path / "train.jsonl")
    overrides = settings(saved_models / "llama", tmp_path, "train.steps=1", "output.save_every=1")
    with forked_ranks(4, overrides, f"{__name__}:train_and_count") as ranks:
        assert ranks.wait() == [0] * 4, ranks.shown()
    found = [json.loads(path.read_text()) for path in tmp_path.glob("run/?.json")]
    assert [each["sockets"] for each in found] == [2 * 3 + 2] * 4


JOIN = """
import os, resource
from hyper_parallel.core.communication.side_group import side_group
from hyper_parallel.platform import get_platform
used = len(os.listdir("/dev/fd"))
resource.setrlimit(resource.RLIMIT_NOFILE, (used, used + {spare}))
get_platform().join_world()
side_group()
"""


@pytest.mark.parametrize(("spare", "last_words"), [(100, ""), (3, "Have the hard limit, `ulimit -Hn`, raised.")])
def test_only_the_hard_limit_counts(spare, last_words):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    script = [sys.executable, "-c", JOIN.format(spare=spare)]
    done = subprocess.run(script, env=environment, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr.strip().endswith(last_words)) == (bool(last_words), True), done.stderr
