"""Summing gradients over the ranks that split a model's layers, where several of them hold the same values."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.communication.collectives import summed
from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.core.fully_shard.param import ShardedParam


class SharedGradients:
    """Runs just before a reduction, so each contribution is summed once, however gradients accumulate."""

    def __init__(self, params: Sequence[ShardedParam], dtype: torch.dtype, device: torch.device) -> None:
        shares = {index: p.share for index, p in enumerate(params) if p.share is not None and p.share.is_summed}
        self._dtype = dtype
        self._group: ProcessGroup | None = next((share.group for share in shares.values()), None)
        self._copies = {
            index: None if share.split is None else _Copies(share.split, share.group.rank(), device)
            for index, share in shares.items()
        }

    def sum(self, gradients: list[Tensor | None]) -> None:
        """In place in the list, with one transfer."""
        present = {i: gradient.to(self._dtype) for i in self._copies if (gradient := gradients[i]) is not None}
        if not present or self._group is None:
            return
        parts = {i: copies.pick(g) if (copies := self._copies[i]) else g for i, g in present.items()}
        totals = summed(torch.cat([part.flatten() for part in parts.values()]), self._group)
        for (index, part), total in zip(parts.items(), totals.split([p.numel() for p in parts.values()]), strict=True):
            copies = self._copies[index]
            gradients[index] = copies.put(total.view_as(part), present[index]) if copies else total.view_as(part)


class _Copies:
    """Maps a rank's indices of a split tensor to a list of all the indices that several ranks hold."""

    def __init__(self, split: Split, rank: int, device: torch.device) -> None:
        is_shared, own = split.holders() > 1, split.indices(rank)
        self._dim, self._count = split.dim, int(is_shared.sum())
        self._local = is_shared[own].nonzero()[:, 0].to(device)
        self._listed = (is_shared.cumsum(0) - 1)[own[is_shared[own]]].to(device)

    def pick(self, gradient: Tensor) -> Tensor:
        shape = (*gradient.shape[: self._dim], self._count, *gradient.shape[self._dim + 1 :])
        own = gradient.index_select(self._dim, self._local)
        return gradient.new_zeros(shape).index_copy_(self._dim, self._listed, own)

    def put(self, total: Tensor, gradient: Tensor) -> Tensor:
        return gradient.index_copy_(self._dim, self._local, total.index_select(self._dim, self._listed))
