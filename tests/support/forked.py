"""Ranks as a launcher would start them, but forked from a process that has done the imports, so that dying is cheap."""

import json
import multiprocessing
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from hyper_parallel.config import load_config
from hyper_parallel.launch import rank as rank_module

TRAIN = "hyper_parallel.trainer.run:train"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


class ForkedRanks:
    def __init__(self, size, overrides, entry_point, scratch):
        self._scratch = scratch
        self.processes = [
            _context.Process(target=_rank, args=(rank, size, overrides, entry_point, scratch, dict(os.environ)))
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def wait_until_met(self):
        """From then on the ranks watch each other. Before, that is their launcher's job."""
        wait_until(lambda: len(list(self._scratch.glob("*.met"))) == len(self.processes) or not self.is_running)

    def wait(self, ranks=None, timeout_s=120):
        """The exit codes. Nobody helps these ranks to exit."""
        waited = [process for rank, process in enumerate(self.processes) if ranks is None or rank in ranks]
        wait_until(lambda: not any(process.is_alive() for process in waited), timeout_s)
        return [process.exitcode for process in waited]

    def shown(self):
        """The causes that the user would read."""
        return [json.loads(path.read_text()) for path in self._scratch.glob("*.shown")]


@contextmanager
def forked_ranks(size, overrides, entry_point=TRAIN):
    with tempfile.TemporaryDirectory() as scratch:
        ranks = ForkedRanks(size, overrides, entry_point, Path(scratch))
        try:
            yield ranks
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


def wait_until(condition, timeout_s=120, poll_s=0.01):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(poll_s)


def _rank(rank, size, overrides, entry_point, scratch, environment):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(size), CUDA_VISIBLE_DEVICES="")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def announce(cause, is_speaker):
        if is_speaker:
            (scratch / f"{rank}.shown").write_text(json.dumps(str(cause)))

    def call(*arguments, call=rank_module._call):
        (scratch / f"{rank}.met").touch()
        return call(*arguments)

    with mock.patch.object(rank_module, "_call", call):
        rank_module.run_rank(entry_point, load_config(None, overrides), scratch / "ranks", announce)
