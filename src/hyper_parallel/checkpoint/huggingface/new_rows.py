"""A table over the vocabulary, with rows for new tokens."""

from functools import cache

import torch
from torch import Tensor

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.core.dtensor.layout import Region

_SUMMED_ROWS = 4096


def with_new_rows(table: LazyTensor, new: range, size: int) -> LazyTensor:
    """With `size` rows. The `new` ones, and those that it lacks, are the mean of the rows before them.

    A bias keeps the entries that it has, since an adapter could not hold others.
    """
    stored = table.shape[0]

    @cache
    def mean() -> Tensor:
        old = table.narrow(0, 0, min(new.start, stored))
        total = torch.stack([each.whole().double().sum(0) for each in old.split(_SUMMED_ROWS)]).sum(0)
        return (total / old.shape[0]).to(table.dtype)

    def read(region: Region) -> Tensor:
        rows, values = region[0], torch.empty([each.stop - each.start for each in region], dtype=table.dtype)
        if rows.start < stored:
            values[: stored - rows.start] = table[slice(rows.start, min(rows.stop, stored)), *region[1:]]
        for ids in (range(stored, size), new if table.ndim > 1 else range(0)):
            if (start := max(ids.start, rows.start)) < (stop := min(ids.stop, rows.stop)):
                values[start - rows.start : stop - rows.start] = mean()[region[1:]]
        return values

    return LazyTensor((max(stored, size), *table.shape[1:]), table.dtype, read)
