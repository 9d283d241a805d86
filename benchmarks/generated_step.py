"""Forward and backward with a generated file, beside the ordinary path, on 2 CPU ranks.

Run it on an idle machine. Both models live in the same processes and take turns, so that drift hits them alike.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from cpu_runs import config_of

from hyper_parallel import forward_backward
from hyper_parallel.blueprint import Blueprint, resolve_auto
from hyper_parallel.codegen.bundle import generate
from hyper_parallel.platform import get_platform

RANKS, WARM_UP_STEPS = 2, 3
# Small models, in which the cost of the calls themselves would show.
CASES = {
    "tp": ("dense", "parallel.tp=2"),
    "tp, sp": ("dense", "parallel.tp=2 parallel.sp=true"),
    "cp, ulysses": ("dense", "parallel.cp=2"),
    "cp, ring": ("dense", "parallel.cp=2 parallel.cp_mode=ring"),
    "ep": ("moe", "parallel.ep=2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60, help="of each model")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    print("| strategy | ordinary, ms | generated, ms | time vs ordinary | its quartiles |")
    print("|---|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(run_rank, (arguments.steps, folder), RANKS)


def run_rank(rank: int, steps: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    for name, (model, settings) in CASES.items():
        if rank == 0:
            generate(config_of(model, settings), RANKS, f"{folder}/bundle")
        dist.barrier()
        configs = [config_of(model, settings + extra) for extra in ("", f" model.generated={folder}/bundle")]
        ordinary, generated = times_in_turn(configs, steps)
        low, middle, high = statistics.quantiles(
            ours / theirs for ours, theirs in zip(generated, ordinary, strict=True)
        )
        medians = " | ".join(f"{1000 * statistics.median(times):.1f}" for times in (ordinary, generated))
        if rank == 0:
            print(f"| {name} | {medians} | {middle:.2f}x | {low:.2f} to {high:.2f} |", flush=True)
    dist.destroy_process_group()


def times_in_turn(configs: list, steps: int) -> list[list[float]]:
    blueprints = [Blueprint.of(resolve_auto(config, get_platform())) for config in configs]
    shape = (1, configs[0].data.seq_len)
    ids = torch.randint(blueprints[0].text_config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    times = {blueprint.build(): [] for blueprint in blueprints}
    for step in range(WARM_UP_STEPS + steps):
        for model in reversed(times) if step % 2 else times:
            dist.barrier()
            start = time.perf_counter()
            forward_backward(model, [{"input_ids": ids, "labels": ids}])
            times[model].append(time.perf_counter() - start)
            model.zero_grad()
    return [each[WARM_UP_STEPS:] for each in times.values()]


if __name__ == "__main__":
    main()
