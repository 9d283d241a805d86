"""A plain PyTorch loop that teaches a small transformer its own source, byte by byte, with sharded weights.

torchrun --nproc-per-node 2 examples/fully_shard_loop.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from hyper_parallel import clip_grad_norm_, fully_shard
from hyper_parallel.platform import get_platform

STEPS, ROWS, LENGTH, WIDTH = 20, 8, 64, 64
TEXT = torch.tensor(list(Path(__file__).read_bytes()))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each next byte."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, rows.device)
        hidden = self.embedding(rows[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def rows_of(step: int) -> torch.Tensor:
    """For all ranks together."""
    starts = torch.randint(len(TEXT) - LENGTH, (ROWS, 1), generator=torch.Generator().manual_seed(step))
    return TEXT[starts + torch.arange(LENGTH + 1)]


def main() -> None:
    get_platform().join_world()  # chooses this rank's device, and calls init_process_group
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ROWS % ranks:
        raise SystemExit(f"The {ROWS} rows of a step do not divide among {ranks} ranks. Change ROWS.")
    torch.manual_seed(0)  # every rank builds the same model, and keeps its part
    model = Model()
    for block in model.blocks:
        fully_shard(block)
    fully_shard(model)  # the root last
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(1, STEPS + 1):
        loss = model(rows_of(step)[rank::ranks].to(get_platform().device))
        loss.backward()  # gradients are averaged over the ranks
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step}  loss {mean:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
