"""LlamaFactory's step time on two CPU ranks: on its own multi-process path, which is DDP there, and through us.

`make llamafactory-benchmark` runs this in LlamaFactory's environment. Run it on an idle machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from transformers import TrainerCallback

from tests.llamafactory.check import save_model
from tests.llamafactory.launch import run, write_dataset

TOKENS, WARM_UP_STEPS, STEPS = 128, 2, 4


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.times = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())

    def on_train_end(self, args, state, *_, **__):
        if state.is_world_process_zero:
            seconds = statistics.median(end - start for start, end in pairwise(self.times[WARM_UP_STEPS:]))
            last_loss = [entry["loss"] for entry in state.log_history if "loss" in entry][-1]
            Path(args.output_dir, "timing.json").write_text(json.dumps([seconds, last_loss]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub name, a folder, or tiny")
    name = parser.parse_args().model
    print("| fine-tuning | backend | step, s | speed | last loss |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_model(name, folder / "model")
        examples = [(f"Count from {first}.", " ".join(map(str, range(first, first + TOKENS)))) for first in range(12)]
        settings = write_dataset(folder, examples) | {
            "model_name_or_path": str(folder / "model"),
            "cutoff_len": TOKENS,
            "per_device_train_batch_size": 1,
            "max_steps": WARM_UP_STEPS + STEPS,
            "save_strategy": "no",
        }
        for kind in ("full", "lora"):
            times = []
            for backend, ours in (("LlamaFactory's DDP", None), ("use_hyper_parallel", {})):
                output = run(folder / f"{kind}-{len(times)}", 2, ours, [Clock()], **settings, finetuning_type=kind)
                seconds, loss = json.loads((output / "timing.json").read_text())
                times.append(seconds)
                print(f"| {kind} | {backend} | {seconds:.2f} | {times[0] / seconds:.2f}x | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
