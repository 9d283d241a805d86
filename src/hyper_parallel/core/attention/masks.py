"""Reading a mask that is given as a function."""

from collections.abc import Callable

import torch
from torch import Tensor

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From the indices of row, head, query and key, whether that key is seen."""


def first_keys(mask: MaskFunction, document_starts: Tensor, device: torch.device) -> Tensor:
    """For each token, the index of the first key that it sees, if `mask` applies to each document alone."""
    offsets = torch.arange(len(document_starts), device="cpu") - document_starts
    try:
        first = _first_seen(mask, int(offsets.max()) + 1, torch.device("cpu"))
    except RuntimeError:  # the function holds tensors of its own, so the host has to wait for their device
        first = _first_seen(mask, int(offsets.max()) + 1, device).cpu()
    return document_starts + first[offsets]


def _first_seen(mask: MaskFunction, length: int, device: torch.device) -> Tensor:
    """For each query of a document, by bisection."""
    queries, zero = torch.arange(length, device=device), torch.zeros((), dtype=torch.int64, device=device)
    low, high = torch.zeros_like(queries), queries
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        is_seen = mask(zero, zero, queries, middle)
        low, high = torch.where(is_seen, low, middle + 1), torch.where(is_seen, middle, high)
    return high
