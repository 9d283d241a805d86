"""Muon (Jordan et al., 2024) on sharded matrices: momentum on the shards, orthogonalisation on the whole."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from hyper_parallel.core.dtensor.layout import Layout, layout_of, replaced
from hyper_parallel.core.dtensor.split import share_of
from hyper_parallel.core.optimizer.base import Optimizer, Update
from hyper_parallel.core.torch_private import local_of

# The iteration's coefficients and length are the authors', and torch.optim.Muon's defaults.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # scaling updates to this lets one learning rate serve both (Liu et al., 2025)


class Muon(Optimizer):
    """For matrices, and for stacks of them such as fused experts."""

    def __init__(
        self,
        params: Mapping[str, nn.Parameter],
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        offload: bool = False,
    ) -> None:
        super().__init__(params, weight_decay, offload)
        self.momentum = momentum

    def _initial_state(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        return {"momentum": self._zeros_like(weight)}

    def _batches(self, names: list[str]) -> list[list[str]]:
        """Matrices of one shape, one for each rank that shares them."""
        alike = defaultdict(list)
        for name in names:
            layout = _layout_of_own_matrices(self.params[name])
            alike[layout.split_over, layout.shape].append(name)
        batches = []
        for (groups, _), members in alike.items():
            ranks = groups[-1].size() if groups else 1
            batches += [members[start : start + ranks] for start in range(0, len(members), ranks)]
        return batches

    def _update(self, update: Update) -> None:
        weights, lr = update.weights, update.lr
        layouts = [_layout_of_own_matrices(self.params[name]) for name in weights]
        directions = [
            self._direction(update.states[name]["momentum"], update.gradients[name] * update.scale) for name in weights
        ]
        _orthogonalise_shards(directions, layouts)
        step_size = lr * _ADAMW_UPDATE_RMS * math.sqrt(max(layouts[0].shape[-2:]))
        for weight, direction in zip(weights.values(), directions, strict=True):
            weight.mul_(1 - lr * self.weight_decay).add_(direction, alpha=-step_size)

    def _direction(self, average: Tensor, gradient: Tensor) -> Tensor:
        nesterov = gradient.lerp_(average.lerp_(gradient, 1 - self.momentum), self.momentum)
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


def _layout_of_own_matrices(param: Tensor) -> Layout:
    """The matrices of a stack are independent, so a rank needs only those of which it holds a part."""
    layout = layout_of(param)
    if len(layout.shape) != 3 or not isinstance(param, DTensor):
        return layout
    cuts = {param.device_mesh.get_group(axis): p.dim for axis, p in enumerate(param.placements) if isinstance(p, Shard)}
    if share := share_of(param):
        cuts |= {share.mesh.get_group(axis): split.dim for axis, split in enumerate(share.splits) if split}
    return replace(
        layout,
        shape=replaced(layout.shape, 0, len(local_of(param))),
        boxes=tuple(replace(box, stock_start=replaced(box.stock_start, 0, box.local_start[0])) for box in layout.boxes),
        split_over=tuple(group for group in layout.split_over if cuts[group] != 0),
    )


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
