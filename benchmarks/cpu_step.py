"""Step time and memory on CPU ranks, beside DDP, FSDP2, DeepSpeed and torch's tensor and pipeline parallelism.

Run it on an idle machine. Each engine gets fresh processes with one thread each.
Time is the median step after two to warm up.
Memory is the peak proportional set size of one more step, summed over ranks, so shared pages count once.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from engines import CONTESTS
from transformers import AutoConfig, AutoModelForCausalLM

WARM_UP_STEPS = 2


class Case(NamedTuple):
    contest: str
    engine: str
    tokens: int


class Result(NamedTuple):
    step_s: float
    memory_gib: float
    loss: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="only its config is read")
    parser.add_argument("--contests", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    engines = sorted({engine for contest in CONTESTS.values() for engine in contest.engines})
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 512], help="in each row")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    for contest, tokens in product(arguments.contests, arguments.tokens):
        chosen = [engine for engine in CONTESTS[contest].engines if engine in arguments.engines]
        if chosen:
            print_table(
                contest, tokens, {engine: measure(Case(contest, engine, tokens), arguments) for engine in chosen}
            )


def measure(case: Case, arguments: argparse.Namespace) -> Result:
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(run_rank, (case, arguments, f"{folder}/store", results), arguments.ranks)
    return results.get()


def run_rank(
    rank: int, case: Case, arguments: argparse.Namespace, store: str, results: multiprocessing.SimpleQueue
) -> None:
    os.dup2(2, 1)  # DeepSpeed logs to standard output
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(arguments.ranks), LOCAL_WORLD_SIZE=str(arguments.ranks))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=arguments.ranks)
    torch.manual_seed(0)
    contest = CONTESTS[case.contest]
    make_config = AutoConfig.for_model if contest.model_type else AutoConfig.from_pretrained
    config = make_config(contest.model_type or arguments.model, use_cache=False, **contest.config_overrides)
    step = contest.engines[case.engine](AutoModelForCausalLM.from_config(config, dtype=torch.float32).train())

    rows = torch.Generator().manual_seed(0 if contest.ranks_share_rows else rank)
    times = []
    for _ in range(WARM_UP_STEPS + arguments.steps):
        ids = torch.randint(config.vocab_size, (contest.rows, case.tokens), generator=rows)
        dist.barrier()
        start = time.perf_counter()
        loss = step(ids).item()
        dist.barrier()
        times.append(time.perf_counter() - start)
    totals = torch.tensor([peak_memory_during(lambda: step(ids)) / 2**30, loss / arguments.ranks])
    dist.all_reduce(totals)
    if rank == 0:
        results.put(Result(statistics.median(times[WARM_UP_STEPS:]), *totals.tolist()))
    dist.destroy_process_group()


def peak_memory_during(work: Callable[[], object]) -> int:
    """Apart from the timed steps, since sampling slows them."""
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(psutil.Process().memory_full_info().pss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(samples)


def print_table(contest: str, tokens: int, results: dict[str, Result]) -> None:
    peers = [engine for engine in CONTESTS[contest].peers if engine in results] or list(results)
    peer = min(peers, key=lambda engine: results[engine].step_s)
    print(f"\n| {contest}, {tokens} tokens | step, s | speed vs {peer} | memory, GiB | memory vs {peer} | last loss |")
    print("|---|--:|--:|--:|--:|--:|")
    for engine, (step_s, memory_gib, loss) in results.items():
        speed, memory = results[peer].step_s / step_s, memory_gib / results[peer].memory_gib
        print(f"| {engine} | {step_s:.2f} | {speed:.2f}x | {memory_gib:.2f} | {memory:.2f}x | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
