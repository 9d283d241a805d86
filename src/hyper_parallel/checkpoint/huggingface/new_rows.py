"""A table over the vocabulary, with rows for new tokens."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.core.dtensor.layout import Region

_SUMMED_ROWS = 4096


def vocabulary_tables(stock: Any) -> set[str]:
    """The names of the parameters that have a row for each token."""
    size, head = stock.config.get_text_config(decoder=True).vocab_size, stock.get_output_embeddings()
    tables = [each for each in stock.modules() if each is head or isinstance(each, nn.Embedding)]
    params = {param for table in tables for param in table.parameters() if len(param) == size}
    return {name for name, param in stock.named_parameters(remove_duplicate=False) if param in params}


def with_new_rows(table: LazyTensor, new: range) -> LazyTensor:
    """The `new` ones are the mean of those before them. A table that is padded may have had room for them."""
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
        if (start := max(min(new.start, stored), rows.start)) < (stop := min(new.stop, rows.stop)):
            values[start - rows.start : stop - rows.start] = mean()[region[1:]]
        return values

    return LazyTensor((max(stored, new.stop), *table.shape[1:]), table.dtype, read)
