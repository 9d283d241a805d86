"""Kill ranks at random moments, start the run again each time, and compare its end with an unbroken run's.

python -m tests.fault_run --kills 100
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.forked import forked_ranks, wait_until
from tests.support.models import tiny_model
from tests.support.runs import metrics_of, results_of, settings, write_records

STEPS = 12
SETTINGS = [
    "model.overrides.attention_dropout=0.2",
    "data.shuffle=true",
    "data.eval=0.1",
    f"train={{steps: {STEPS}, global_batch: 3, eval_every: 5}}",
    "optimizer.lr=1e-2",
    "output.save_every=2",
    "output.keep=1",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback, XDG_CACHE_HOME=folder)
        faults = FaultRun(Path(folder), arguments.seed)
        faults.go_on_until(arguments.kills)
    print(
        f"{faults.kills.total()} kills in {faults.runs} runs. Each ended with the unbroken run's metrics and weights."
    )
    print(f"The kills came {', '.join(f'{phase} ({count})' for phase, count in faults.kills.most_common())}.")
    print(f"The other rank exited by itself within {faults.slowest_exit_s:.1f} s.")


class FaultRun:
    """The seed fixes the plan of kills. Where exactly each lands also depends on the machine's timing."""

    def __init__(self, folder, seed):
        self.kills, self.runs, self.slowest_exit_s = Counter(), 0, 0.0
        self._root, self._rng = folder, random.Random(seed)
        tiny_model("llama").save_pretrained(folder / "model")
        self._begin_run()
        self._start_s = self._run_to_end()
        self._step_s = (metrics_of(self._folder)[-1]["time"] - metrics_of(self._folder)[0]["time"]) / STEPS
        self._expected = results_of(self._folder)
        assert len(self._expected[0]) == STEPS

    def go_on_until(self, kills):
        while self.kills.total() < kills:
            self.runs += 1
            self._begin_run()
            for _ in range(min(self._rng.randint(4, 12), kills - self.kills.total())):
                if not self._run_and_kill():
                    break
            self._run_to_end()
            assert results_of(self._folder) == self._expected, f"run {self.runs}"

    def _begin_run(self):
        self._folder = self._root / str(self.runs)
        self._folder.mkdir()
        write_records(self._folder / "train.jsonl")
        self._settings = settings(self._root / "model", self._folder, *SETTINGS)

    def _run_to_end(self):
        """Returns how long it took to get to training."""
        with forked_ranks(2, self._settings) as ranks:
            ranks.wait_until_met()
            met = time.time()
            assert ranks.wait() == [0, 0], ranks.shown()
        return (self._folder / "run/config.yaml").stat().st_mtime - met

    def _run_and_kill(self):
        """Whether the run has yet to finish. Each kill comes a random time after a random event."""
        rng, began = self._rng, time.time()
        victims = rng.choice([[0], [1], [0, 1]])
        event, delay_s = rng.choices(
            [
                ("*", rng.uniform(0, self._start_s)),
                ("run/config.yaml", rng.uniform(0, 8 * self._step_s)),
                ("run/checkpoints/.*.partial", rng.uniform(0, self._step_s / 4)),
                ("run/checkpoints/step-*", 0.0),
                ("run/.model.partial", 0.0),
            ],
            weights=[3, 7, 7, 2, 1],
        )[0]
        earlier = self._stamps(event)
        with forked_ranks(2, self._settings) as ranks:
            ranks.wait_until_met()
            wait_until(lambda: event == "*" or self._stamps(event) - earlier or not ranks.is_running, poll_s=0.002)
            time.sleep(delay_s)
            for victim in victims:
                ranks.processes[victim].kill()
            killed, phase = time.monotonic(), self._phase(began)
            codes = ranks.wait(timeout_s=60)
            assert all(" died " in cause for cause in ranks.shown()), ranks.shown()
        if -signal.SIGKILL in codes:
            self.kills[phase] += 1
            self.slowest_exit_s = max(self.slowest_exit_s, time.monotonic() - killed)
        return not (self._folder / "run/model").exists()

    def _stamps(self, pattern):
        """Tells new files from old ones."""
        try:
            return {(path, path.is_file() and path.stat().st_mtime) for path in self._folder.glob(pattern)}
        except FileNotFoundError:
            return set()

    def _phase(self, began):
        if not any(time > began for _, time in self._stamps("run/config.yaml")):
            return "while starting or resuming"
        if self._stamps("run/checkpoints/.step-*"):
            return "while saving or deleting a checkpoint"
        return "while exporting or ending" if self._stamps("run/*model*") else "in a step"


if __name__ == "__main__":
    main()
