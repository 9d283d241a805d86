"""The host's time for each sharded block in a step, beside FSDP2's, as rank 0 of a fake world.

The blocks have a Llama block's nine parameters, but tiny ones, so a step takes as long as the host needs to issue it.
The engine's share is the step's time less that of the same blocks unsharded. Nothing is sent. The fake backend
would copy a shard once for each rank, so its two collectives are replaced by nothing, unless --fake-copies is given.
"""

import argparse
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import hyper_parallel
from hyper_parallel.platform import get_platform

BLOCKS, PARAMETERS, STEPS = 32, 9, 15
COLLECTIVES = ("all_gather_single", "reduce_scatter_single", "_allgather_base", "_reduce_scatter_base")  # new and old
DONE = SimpleNamespace(wait=lambda: True)
SHAPE = (1024, 16)  # every rank of the largest world has a row


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(SHAPE) for _ in range(PARAMETERS))

    def forward(self, hidden: Tensor) -> Tensor:
        for weight in self.weights:
            hidden = hidden * weight
        return hidden


def stepper(engine: str, world: int) -> Callable[[], float]:
    platform = get_platform()
    model = nn.Sequential(*(Block() for _ in range(BLOCKS))).to(platform.device)
    hidden = torch.ones(SHAPE, device=platform.device, dtype=torch.bfloat16)
    mesh, types = init_device_mesh(platform.device_type, (world,)), (torch.bfloat16, torch.float32)
    for module in (*model, model):
        if engine == "ours":
            policy = hyper_parallel.MixedPrecisionPolicy(*types)
            hyper_parallel.fully_shard(module, mesh=mesh, mp_policy=policy, transport="process_group")
        elif engine == "fsdp2":
            fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(*types))
        else:
            module.bfloat16()

    def step() -> float:
        model.zero_grad()
        platform.synchronize()
        start = time.perf_counter()
        model(hidden).sum().backward()
        return time.perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worlds", nargs="+", type=int, default=[8, 1024])
    parser.add_argument("--fake-copies", action="store_true")
    arguments = parser.parse_args()
    for name in () if arguments.fake_copies else COLLECTIVES:
        setattr(dist.ProcessGroup, name, lambda *_: DONE)
    torch.set_num_threads(1)
    print(
        f"| world, on {get_platform().device_type} | ours, ms a block | fsdp2, ms a block | ratio |\n|--:|--:|--:|--:|"
    )
    for world in arguments.worlds:
        dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
        steps = [stepper(engine, world) for engine in ("unsharded", "ours", "fsdp2")]
        times = torch.tensor([[step() for step in steps] for _ in range(STEPS)])  # in turns, so that drift cancels
        alone, *sharded = times.median(0).values.tolist()
        ours, theirs = ((each - alone) / BLOCKS * 1000 for each in sharded)
        print(f"| {world:,} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
