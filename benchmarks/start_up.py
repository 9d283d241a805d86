"""Time and host memory until a rank has its shards, for a model and one ten times its size, beside FSDP2.

Each engine is rank 0 of a fake world, in a fresh process, and turns bf16 files into fp32 shards. Imports are left out.
Memory is the growth of the peak resident set, less the rank's shards, which on a cluster are on the device.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from hyper_parallel.blueprint import Blueprint, resolve_auto
from hyper_parallel.config import load_config
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.auto import fit_to_devices

COMMON = {"vocab_size": 49152, "num_hidden_layers": 30, "tie_word_embeddings": True}
SHAPES = [  # SmolLM2-135M, and the same with wider layers
    {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
    {"hidden_size": 1920, "intermediate_size": 5504, "num_attention_heads": 30, "num_key_value_heads": 10},
]


def ours(folder: str) -> nn.Module:
    """With the estimate and the plan, as `train` starts."""
    config = load_config(None, [f"model.path={folder}", "train.precision=fp32", "data.seq_len=128"])
    config, _ = fit_to_devices(resolve_auto(config, get_platform()))
    return Blueprint.of(config).build()


def fsdp2(folder: str) -> nn.Module:
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module)
    return model


def write_model(shape: dict[str, int], folder: str) -> int:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **COMMON, **shape), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.save_pretrained(folder)
    return model.num_parameters()


def measure(engine: str, folder: str, world: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = {"ours": ours, "fsdp2": fsdp2}[engine](folder)
    seconds, growth = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    shards = sum(param.to_local().nbytes for param in model.parameters() if param.is_cpu)
    return seconds, (growth * 1024 - shards) / 2**30


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--world", type=int, default=8)
    world = parser.parse_args().world
    print("| parameters | ours, s | ours, GiB | fsdp2, s | fsdp2, GiB |\n|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            parameters = in_new_process(write_model, shape, folder)
            results = [in_new_process(measure, engine, folder, world) for engine in ("ours", "fsdp2")]
        print(f"| {parameters / 1e6:,.0f}M | " + " | ".join(f"{s:.1f} | {gib:.2f}" for s, gib in results) + " |")


if __name__ == "__main__":
    main()
