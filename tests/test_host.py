import os
import subprocess
import sys
from unittest import mock

import pytest

from hyper_parallel import host

CORES = [[0, 8], [1, 9], [2, 10], [3, 11], [4, 12]]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("rank", "ranks", "environment", "expected"),
    [
        (1, 2, {}, {2, 10, 3, 11}),
        (0, 2, {"OMP_NUM_THREADS": "2"}, {0, 8, 1, 9}),
        (0, 2, {"OMP_NUM_THREADS": "1"}, None),
        (0, 2, {"SLURM_CPU_BIND_TYPE": "mask_cpu:"}, None),
        (0, 6, {}, None),
        (0, 1, {}, None),
    ],
)
def test_ranks_get_equal_shares_of_the_cores_unless_others_have_a_say(rank, ranks, environment, expected):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(host, "physical_cores", return_value=CORES),
        mock.patch("os.sched_setaffinity") as pin,
        mock.patch("torch.set_num_threads") as threads,
    ):
        host.take_own_cores(rank, ranks)
    assert {frozenset(call.args[1]) for call in pin.mock_calls} == ({frozenset(expected)} if expected else set())
    assert threads.mock_calls == ([mock.call(2)] if expected else [])


def test_every_allowed_thread_belongs_to_one_core():
    assert sorted(cpu for core in host.physical_cores() for cpu in core) == sorted(os.sched_getaffinity(0))


def test_freed_memory_is_used_again_without_the_kernel():
    script = (
        "import resource; from hyper_parallel.host import keep_freed_memory; keep_freed_memory()\n"
        "faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt\n"
        "b'x' * 2**27; before = faults(); b'y' * 2**27; print(faults() - before)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], timeout=120)) < 20
