"""What the ways through a head share: logits exist for one chunk of tokens and one range of the vocabulary."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.core.matrix_library import times

# Each chunk adds to the whole gradient of the head. Accelerators need many tokens to hide that traffic.
_CHUNK_TOKENS = {"cpu": 256}
_CHUNK_TOKENS_ON_ACCELERATOR = 2048

LOG_OF_NOTHING = -1e4
"""In place of the log-probability of a banned token, since `0 * -inf` is not a number."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * logits / cap)`, or only the scaling."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def slope_at(self, transformed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else self.scale * (1 - (transformed / self.cap).square())


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class VocabularyRange:
    """Where this rank's part of the vocabulary starts, and how to combine a value with the other parts' ranks."""

    start: int = 0
    max_over_ranks: Callable[[Tensor], Tensor] = _unchanged
    sum_over_ranks: Callable[[Tensor], Tensor] = _unchanged
    largest_size: int | None = None
    """Of any rank, since all must cut the tokens into the same chunks."""

    def own_columns(self, targets: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """For `gather` on `size` logits a token, and whether each target is among those. Both are `[tokens, 1]`."""
        columns = (targets - self.start)[:, None]
        is_here = (columns >= 0) & (columns < size)
        return columns * is_here, is_here


def chunk_tokens(device_type: str) -> int:
    """Where the logits are copied to fp32."""
    return _CHUNK_TOKENS.get(device_type, _CHUNK_TOKENS_ON_ACCELERATOR)


def chunks_of(hidden: Tensor, size: int) -> list[slice]:
    """At least one, so that a rank without a labelled token has the same graph as the others."""
    return [slice(start, start + size) for start in range(0, max(len(hidden), 1), size)]


@contextmanager
def cast_alike(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The three in the type of their product. Autocast is off in the block, since backward runs without it."""
    kind = hidden.device.type
    autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocasts else weight.dtype
    with torch.autocast(kind, enabled=False) if autocasts else nullcontext():
        yield hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return times(hidden, weight.T) if bias is None else functional.linear(hidden, weight, bias)


class HeadGradients:
    """Those of the hidden states, the weight and the bias that are `needed`, from each chunk's gradient of logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, needed: Sequence[bool]) -> None:
        self._hidden, self._weight, self._needs_weight = hidden, weight, needed[1]
        self._d_hidden = torch.empty_like(hidden) if needed[0] else None
        self._d_weight: Tensor | None = None
        self._d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needed[2] else None

    def add(self, chunk: slice, d_logits: Tensor) -> None:
        hidden = self._hidden[chunk]
        if self._d_hidden is not None:
            self._d_hidden[chunk] = times(d_logits, self._weight)
        if self._d_weight is not None and hidden.dtype == torch.float32:
            self._d_weight.addmm_(d_logits.T, hidden)
        elif self._d_weight is not None:
            self._d_weight.add_(d_logits.T @ hidden)
        elif self._needs_weight:
            self._d_weight = times(d_logits.T, hidden)
            if len(hidden) < len(self._hidden):  # several chunks are summed in fp32
                self._d_weight = self._d_weight.float()
        if self._d_bias is not None:
            self._d_bias += d_logits.sum(0, dtype=torch.float32)

    def finish(self, vocabulary: VocabularyRange) -> list[Tensor | None]:
        if self._d_hidden is not None:
            self._d_hidden = vocabulary.sum_over_ranks(self._d_hidden)
        gradients = self._d_hidden, self._d_weight, self._d_bias
        return [None if each is None else each.to(self._weight.dtype) for each in gradients]
