"""Runs of the real LlamaFactory on CPU ranks, which are forked so that it is imported only once."""

import json
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import yaml

EXAMPLE = Path(__file__).parents[2] / "examples/llamafactory/sft.yaml"
TIMEOUT_S = 900

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["llamafactory.train.tuner", "hyper_parallel.integration.llamafactory"])


def write_dataset(folder, examples):
    """As `own`, from pairs of a question and its answer."""
    (folder / "own.json").write_text(json.dumps([{"instruction": q, "input": "", "output": a} for q, a in examples]))
    (folder / "dataset_info.json").write_text(json.dumps({"own": {"file_name": "own.json"}}))
    return {"dataset": "own", "dataset_dir": str(folder), "cache_dir": str(folder / "cache")}


def run(folder, ranks, hyper_parallel_args, callbacks=(), **changes):
    """The example with `changes`. Without `hyper_parallel_args` it runs on LlamaFactory's own trainer."""
    folder.mkdir(parents=True)
    config = yaml.safe_load(EXAMPLE.read_text()) | {"output_dir": str(folder / "output"), "use_cpu": True} | changes
    config |= {"use_hyper_parallel": hyper_parallel_args is not None, "hyper_parallel_args": str(folder / "ours.json")}
    (folder / "ours.json").write_text(json.dumps(hyper_parallel_args))
    if ranks > 1:
        config["ddp_backend"] = "gloo"
    processes = [_context.Process(target=_rank, args=(folder, rank, ranks, config, callbacks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    deadline, running = time.monotonic() + TIMEOUT_S, processes
    while running and not any(process.exitcode for process in processes):
        if not wait([process.sentinel for process in running], deadline - time.monotonic()):
            break
        running = [process for process in processes if process.is_alive()]
    for process in processes:
        process.kill()
        process.join()
    if any(process.exitcode for process in processes):
        logs = "\n".join(path.read_text()[-4000:] for path in sorted(folder.glob("*.log")))
        raise RuntimeError(f"{folder.name} failed or timed out:\n{logs}")
    return folder / "output"


def _rank(folder, rank, ranks, config, callbacks):
    import torch.distributed as dist
    from llamafactory.train.tuner import run_exp

    with (folder / f"rank-{rank}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    run_exp(config, list(callbacks))
