"""The share of a step that the ranks of a pipeline spend waiting, measured and simulated, for each schedule.

Run it on an idle machine with a core for each rank. A rank counts as busy while it performs an action.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from transformers import AutoConfig, AutoModelForCausalLM

from hyper_parallel import Strategy, forward_backward, parallelize
from hyper_parallel.distributed.pipeline.executor import Executor
from hyper_parallel.distributed.pipeline.links import StageMessage
from hyper_parallel.distributed.pipeline.schedule import Action, make_schedule

# SmolLM2-135M's blocks. The vocabulary is small, so that the stages are nearly equal.
WIDTHS = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
VOCABULARY, BLOCKS_A_RANK, TOKENS, WARM_UP_STEPS, STEPS = 512, 4, 256, 1, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--micro-batches", type=int, default=4)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    print("| schedule | passes, s | idle, measured | simulated from measured actions | simulated, ideal |")
    print("|---|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(run_rank, (arguments, f"{folder}/store"), arguments.ranks)


def run_rank(rank: int, arguments: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=arguments.ranks)
    for name in ("gpipe", "1f1b", "interleaved", "zbv"):
        row = measure(Strategy(pp=arguments.ranks, pp_schedule=name), arguments.micro_batches)
        if rank == 0:
            print(row, flush=True)
    dist.destroy_process_group()


def measure(strategy: Strategy, micro_batches: int) -> str:
    config = AutoConfig.for_model(
        "llama", vocab_size=VOCABULARY, num_hidden_layers=BLOCKS_A_RANK * strategy.pp, **WIDTHS
    )
    model = parallelize(AutoModelForCausalLM.from_config(config), strategy)
    rows = torch.randint(VOCABULARY, (micro_batches, 1, TOKENS), generator=torch.Generator().manual_seed(0))
    steps = [timed_step(model, rows) for _ in range(WARM_UP_STEPS + STEPS)][WARM_UP_STEPS:]

    spans = [max(end for _, end in step.values()) - min(start for start, _ in step.values()) for step in steps]
    busy = [sum(end - start for start, end in step.values()) / strategy.pp for step in steps]
    measured = statistics.median(1 - work / span for work, span in zip(busy, spans, strict=True))
    durations = defaultdict(list)
    for action, (start, end) in (item for step in steps for item in step.items()):
        durations[action.kind, action.stage].append(end - start)
    schedule = make_schedule(strategy.pp_schedule, strategy.pp, strategy.chunks, micro_batches)
    simulated = schedule.idle_share(lambda action: statistics.median(durations[action.kind, action.stage]))
    ideal = schedule.idle_share()
    return (
        f"| {strategy.pp_schedule} | {statistics.median(spans):.2f} | {measured:.1%} | {simulated:.1%} | {ideal:.1%} |"
    )


def timed_step(model: torch.nn.Module, rows: torch.Tensor) -> dict[Action, tuple[float, float]]:
    """The start and end of every rank's actions, by the clock that the host's processes share."""
    own, perform = {}, Executor.perform

    def timed(executor: Executor, action: Action, message: StageMessage) -> None:
        start = time.monotonic()
        perform(executor, action, message)
        own[action] = start, time.monotonic()

    dist.barrier()
    with mock.patch.object(Executor, "perform", timed):
        forward_backward(model, [{"input_ids": row, "labels": row} for row in rows])
    model.zero_grad()
    everyone = [{}] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return {action: times for of_rank in everyone for action, times in of_rank.items()}


if __name__ == "__main__":
    main()
