"""Activations held on the device, and step time, for each `memory` setting, beside torch's own tools.

One process trains on one row, in bf16-mixed on an accelerator and in fp32 on the CPU. Run it on an idle machine.
Held is how much the allocator's bytes in use grow from the first block's start to the last block's end.
On the CPU that is glibc's allocator, less the copies that stand for host memory.
"""

import argparse
import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from hyper_parallel import MixedPrecisionPolicy, forward_backward, parallelize
from hyper_parallel.config import MemoryConfig, OptimizerConfig
from hyper_parallel.models.structure import find_blocks
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.optimizers import build_optimizers

OURS = {
    "none": {},
    "recompute=norm": {"recompute": "norm"},
    "recompute=attention": {"recompute": "attention"},
    "recompute=mlp": {"recompute": "mlp"},
    "recompute=selective": {"recompute": "selective"},
    "recompute=full": {"recompute": "full"},
    "swap=attention": {"swap": "attention"},
    "swap=blocks": {"swap": "blocks"},
    "recompute=full,swap=blocks": {"recompute": "full", "swap": "blocks"},
    "offload=optimizer": {"offload": "optimizer"},
    "offload=all": {"offload": "all"},
}


class Result(NamedTuple):
    held_gib: float
    swapped_gib: float
    peak_gib: float | None
    step_s: float
    loss: float


class CountedSaveOnCpu(save_on_cpu):
    """With `pin_memory`, torch makes a real copy of a CPU tensor too."""

    def __init__(self) -> None:
        super().__init__(pin_memory=True)
        self.sent_bytes, self._pack = 0, self.pack_hook
        self.pack_hook = self._count_and_pack

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def _count_and_pack(self, tensor: Tensor) -> Any:
        self.sent_bytes += tensor.nbytes
        return self._pack(tensor)


def use_checkpoint(block: nn.Module, _saver: CountedSaveOnCpu) -> None:
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def save_block(block: nn.Module, saver: CountedSaveOnCpu) -> None:
    block.forward = partial(saver.run, block.forward)


PEERS = {
    "torch-checkpoint": use_checkpoint,
    "torch-save_on_cpu-attention": lambda block, saver: save_block(block.self_attn, saver),
    "torch-save_on_cpu-blocks": save_block,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="only its config is read")
    parser.add_argument("--modes", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--layers", nargs="+", type=int, default=[12])
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    get_platform().join_world()
    for layers in arguments.layers:
        print(f"\n| {layers} blocks | held, GiB | swapped, GiB | peak, GiB | step, s | time vs first | last loss |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        first = None
        for mode in arguments.modes:
            result = measure(mode, layers, arguments)
            first = first or result
            peak = "" if result.peak_gib is None else f"{result.peak_gib:.2f}"
            print(
                f"| `{mode}` | {result.held_gib:.3f} | {result.swapped_gib:.3f} | {peak} | {result.step_s:.2f} "
                f"| {result.step_s / first.step_s:.3f}x | {result.loss:.4f} |",
                flush=True,
            )


def build(mode: str, layers: int, arguments: argparse.Namespace, saver: CountedSaveOnCpu) -> nn.Module:
    platform = get_platform()
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(arguments.model, num_hidden_layers=layers)
    with platform.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if platform.is_accelerator else None
    parallelize(model, memory=MemoryConfig(**OURS.get(mode, {})), mp_policy=policy, compile=arguments.compile)
    for block in find_blocks(model).values() if mode in PEERS else ():
        PEERS[mode](block, saver)
    return model


def measure(mode: str, layers: int, arguments: argparse.Namespace) -> Result:
    gc.collect()
    platform, saver = get_platform(), CountedSaveOnCpu()
    model = build(mode, layers, arguments, saver)
    optimizers = build_optimizers(model, OptimizerConfig())
    blocks, in_use = list(find_blocks(model).values()), []
    blocks[0].register_forward_pre_hook(lambda *_: in_use.append(bytes_in_use()))
    blocks[-1].register_forward_hook(lambda *_: in_use.append(bytes_in_use()))
    rows, times = torch.Generator().manual_seed(0), []
    for _ in range(1 + arguments.steps):
        ids = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=rows)
        metrics, saver.sent_bytes = {"swapped_gib": 0.0}, 0
        if platform.is_accelerator:
            torch.accelerator.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = forward_backward(model, [{"input_ids": ids, "labels": ids}], metrics)
        for optimizer in optimizers:
            optimizer.step(1e-4)
        model.zero_grad()
        platform.synchronize()
        times.append(time.perf_counter() - start)
    # Our host pages date from the first step, so they are not in the growth.
    held = in_use[-1] - in_use[-2] - (0 if platform.is_accelerator else saver.sent_bytes)
    peak = platform.peak_memory_bytes() / 2**30 if platform.is_accelerator else None
    swapped = metrics["swapped_gib"] + saver.sent_bytes / 2**30
    return Result(held / 2**30, swapped, peak, statistics.median(times[1:]), loss.item())


class MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple(zip(_NAMES.split(), [ctypes.c_size_t] * 10, strict=True))


def bytes_in_use() -> int:
    if get_platform().is_accelerator:
        return torch.accelerator.memory_allocated()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.uordblks + info.hblkhd  # in the heap, and mapped alone


if __name__ == "__main__":
    main()
