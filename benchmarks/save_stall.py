"""How long a save holds up training, beside torch's synchronous `dcp.save` of the same weights and AdamW state.

Run it on an idle machine. The two take turns in the same processes, and both sync their files to the same folder.
A stall is the time in the call, on the slowest rank. Time lost also counts how much slower the following steps are,
since on CPU ranks the writer shares their cores.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as multiprocessing
from torch.distributed.tensor import DTensor

from hyper_parallel import forward_backward
from hyper_parallel.blueprint import Blueprint, resolve_auto
from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.config import load_config
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.optimizers import build_optimizers

STEPS_AFTER = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="only its config is read")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="in each rank's one row")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", WORLD_SIZE=str(arguments.ranks))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        multiprocessing.spawn(run_rank, (arguments, Path(folder)), arguments.ranks)


def run_rank(rank: int, arguments: argparse.Namespace, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    platform = get_platform()
    platform.join_world(store=dist.FileStore(str(folder / "store")))
    config = resolve_auto(load_config(None, [f"model.path={arguments.model}", "model.init=random"]), platform)
    blueprint = Blueprint.of(config)
    model = blueprint.build()
    (optimizer,) = build_optimizers(model, config.optimizer)
    saver = Saver(model, Description(blueprint.source))
    ids = torch.randint(blueprint.text_config.vocab_size, (1, arguments.tokens))

    def train() -> None:
        for _ in range(STEPS_AFTER):
            forward_backward(model, [{"input_ids": ids, "labels": ids}])
            optimizer.step(1e-5)
            model.zero_grad()

    def save_with_dcp() -> None:
        state = {name: param.detach() for name, param in model.named_parameters()}
        for name, moments in optimizer.state.items():
            state |= {f"{name}.{key}": sharded_like(state[name], value) for key, value in moments.items()}
        dcp.save(state, checkpoint_id=folder / "saved")

    def save_ours() -> None:
        saver.save(folder / "saved", 1, optimizer.state, {})

    def clear() -> None:
        if rank == 0:
            shutil.rmtree(folder / "saved")
            os.sync()

    train()
    rounds = []
    for _ in range(arguments.rounds):
        plain, theirs = timed(train), timed(save_with_dcp)
        timed(clear)
        stall = timed(save_ours)
        lost = stall + timed(lambda: (train(), saver.wait())) - plain
        timed(clear)
        rounds.append((theirs, stall, lost, plain / STEPS_AFTER))
    if rank == 0:
        print_table(rounds)
    dist.destroy_process_group()


def sharded_like(param: DTensor, local: torch.Tensor) -> torch.Tensor:
    if not local.ndim:
        return local
    return DTensor.from_local(local, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    work()
    get_platform().synchronize()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def print_table(rounds: list[tuple[float, ...]]) -> None:
    print("| save | `dcp.save` s | our stall s | ratio | time lost s | a step s |\n|---|--:|--:|--:|--:|--:|")
    rows = {str(number): each for number, each in enumerate(rounds, 1)}
    rows["median"] = tuple(map(statistics.median, zip(*rounds, strict=True)))
    for name, (theirs, stall, lost, step) in rows.items():
        print(f"| {name} | {theirs:.2f} | {stall:.2f} | {stall / theirs:.2f} | {lost:.2f} | {step:.2f} |")


if __name__ == "__main__":
    main()
