"""A dry run on torch's fake backend, as the start-up benchmark makes."""

import subprocess
import sys

SCRIPT = """
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from hyper_parallel.config import Strategy
from hyper_parallel.distributed.mesh import build_meshes, resolve_degrees
from hyper_parallel.platform import get_platform

dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
print(build_meshes(resolve_degrees(Strategy(tp=2), 8), get_platform("cpu")).named["dp_shard"].size())
"""


def test_a_backend_without_a_timeout_of_its_own_gets_its_groups():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["4"], done.stderr
