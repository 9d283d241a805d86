"""Muon (Jordan et al., 2024) on sharded matrices: momentum on the shards, orthogonalisation on the whole."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.core.dtensor.layout import Layout, layout_of
from hyper_parallel.core.optimizer.base import Optimizer

# The iteration's coefficients and length are the authors', and torch.optim.Muon's defaults.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # scaling updates to this lets one learning rate serve both (Liu et al., 2025)


class Muon(Optimizer):
    """For matrices, and for stacks of them such as fused experts."""

    def __init__(self, params: Mapping[str, nn.Parameter], weight_decay: float = 0.0, momentum: float = 0.95) -> None:
        super().__init__(params, weight_decay)
        self.momentum = momentum

    def _update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], lr: float) -> None:
        layouts = {name: layout_of(self.params[name]) for name in weights}
        alike = defaultdict(list)
        for name, layout in layouts.items():
            alike[layout.split_over, layout.shape].append(name)
        for (groups, shape), names in alike.items():
            ranks = groups[-1].size() if groups else 1
            for start in range(0, len(names), ranks):
                batch = names[start : start + ranks]
                directions = [self._direction(name, gradients[name]) for name in batch]
                _orthogonalise_shards(directions, [layouts[name] for name in batch])
                step_size = lr * _ADAMW_UPDATE_RMS * math.sqrt(max(shape[-2:]))
                for name, direction in zip(batch, directions, strict=True):
                    weights[name].mul_(1 - lr * self.weight_decay).add_(direction, alpha=-step_size)

    def _direction(self, name: str, gradient: Tensor) -> Tensor:
        if name not in self.state:
            self.state[name] = {"momentum": torch.zeros_like(gradient)}
        average = self.state[name]["momentum"].lerp_(gradient, 1 - self.momentum)
        nesterov = gradient.lerp(average, self.momentum)
        return nesterov.float() if nesterov.is_cpu else nesterov.bfloat16()  # most CPUs are slow in bf16


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix towards 1, by a Newton-Schulz iteration."""
    is_tall = matrices.size(-2) > matrices.size(-1)
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * gram @ gram) @ wide
    return wide.mT if is_tall else wide


def _orthogonalise_shards(shards: Sequence[Tensor], layouts: Sequence[Layout]) -> None:
    """Rank i works on tensor i, so that the ranks share the work and none holds more than two whole."""
    if not layouts[0].split_over:
        for shard in shards:
            shard.copy_(orthogonalise(shard))
        return
    group = layouts[0].split_over[-1]
    for owner, (shard, layout) in enumerate(zip(shards, layouts, strict=True)):
        whole = layout.assemble(shard, owner)
        if owner == group.rank():
            own = whole
    if group.rank() < len(shards):
        own = orthogonalise(own).contiguous()
    for owner, (shard, layout) in enumerate(zip(shards, layouts, strict=True)):
        result = own if owner == group.rank() else whole
        dist.broadcast(result, group=group, group_src=owner)
        layout.take(result, shard)
