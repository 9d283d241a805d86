"""Cross-entropy from the head's input, a few tokens at a time, so that the full logits never exist."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hyper_parallel.core.kernels.twins import TRITON_CROSS_ENTROPY, Vocabulary
from hyper_parallel.core.matrix_library import times

# Each chunk adds to the whole gradient of the head. Accelerators need many tokens to hide that traffic.
_CHUNK_TOKENS = {"cpu": 256}
_CHUNK_TOKENS_ON_ACCELERATOR = 2048
_CHUNK_LOGITS_IN_PLACE = 2**30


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
    """Where this rank's rows of the head start, and how to combine a value with the ranks that hold the others."""

    start: int = 0
    max_over_ranks: Callable[[Tensor], Tensor] = _unchanged
    sum_over_ranks: Callable[[Tensor], Tensor] = _unchanged
    most_rows: int | None = None
    """Of any rank, since all must cut the tokens into the same chunks."""


IntoGradient = Callable[[Tensor, Tensor, LogitTransform, VocabularyRange], tuple[Tensor, Tensor]]
"""From the head's output and the targets to the summed loss and its gradient. It may overwrite the output."""


class Chunking(NamedTuple):
    tokens: int
    into_gradient: IntoGradient

    @classmethod
    def widened(cls, device_type: str) -> Self:
        """With a copy of the logits in fp32."""
        return cls(_CHUNK_TOKENS.get(device_type, _CHUNK_TOKENS_ON_ACCELERATOR), _into_gradient)

    @classmethod
    def in_place(cls, vocabulary_size: int) -> Self:
        return cls(_CHUNK_LOGITS_IN_PLACE // vocabulary_size, _into_gradient_with_triton)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    vocabulary: VocabularyRange,
    chunking: Chunking | None = None,
) -> Tensor:
    """The loss summed over `hidden`'s tokens, in fp32."""
    device_type = hidden.device.type
    autocasts = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if autocasts else weight.dtype
    if chunking is None:
        size = vocabulary.most_rows or len(weight)
        is_in_place = dtype == torch.bfloat16 and TRITON_CROSS_ENTROPY.runs_on(hidden.device, Vocabulary(size))
        chunking = Chunking.in_place(size) if is_in_place else Chunking.widened(device_type)
    with torch.autocast(device_type, enabled=False) if autocasts else nullcontext():
        operands = (hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return _LinearCrossEntropy.apply(*operands, targets, transform, vocabulary, chunking, torch.is_grad_enabled())


def recomputed_cross_entropy(
    hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, transform: LogitTransform
) -> Tensor:
    """The same for a `head` that is more than one product, at the cost of running it again in backward."""

    def chunk_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(transform(head(hidden[None])[0].float()), targets, reduction="sum")

    chunks = _chunks(hidden, Chunking.widened(hidden.device.type).tokens)
    losses = [checkpoint(chunk_loss, hidden[chunk], targets[chunk], use_reentrant=False) for chunk in chunks]
    return torch.stack(losses).sum()


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in forward, while each chunk's logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        vocabulary: VocabularyRange,
        chunking: Chunking,
        with_gradients: bool,
    ) -> Tensor:
        for_hidden, for_weight, for_bias = (with_gradients and needed for needed in ctx.needs_input_grad[:3])
        loss = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if for_hidden else None
        d_weight = None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if for_bias else None
        chunks = _chunks(hidden, chunking.tokens)
        for chunk in chunks:
            logits = times(hidden[chunk], weight.T) if bias is None else functional.linear(hidden[chunk], weight, bias)
            part, logits = chunking.into_gradient(logits, targets[chunk], transform, vocabulary)
            loss += part
            if d_hidden is not None:
                d_hidden[chunk] = times(logits, weight)
            if for_weight and len(chunks) == 1:
                d_weight = times(logits.T, hidden)
            elif for_weight:
                d_weight = _add_product(d_weight, logits.T, hidden[chunk])
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
            del logits
        if d_hidden is not None:
            d_hidden = vocabulary.sum_over_ranks(d_hidden)
        ctx.gradients = [None if each is None else each.to(weight.dtype) for each in (d_hidden, d_weight, d_bias)]
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # scaled in place, so a second backward must fail
        return *(None if each is None else each.mul_(d_loss) for each in gradients), None, None, None, None, None


def _into_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, vocabulary: VocabularyRange
) -> tuple[Tensor, Tensor]:
    dtype, logits = logits.dtype, transform(logits.float())
    slope, columns = transform.slope_at(logits), (targets - vocabulary.start)[:, None]
    is_here = (columns >= 0) & (columns < logits.size(1))
    columns = columns * is_here
    logits -= vocabulary.max_over_ranks(logits.amax(1, keepdim=True))
    picked = logits.gather(1, columns) * is_here
    picked, total = vocabulary.sum_over_ranks(torch.stack([picked, logits.exp_().sum(1, keepdim=True)]))
    logits.div_(total).scatter_add_(1, columns, -is_here.float())
    return (total.log() - picked).sum(), (logits if transform == LogitTransform() else logits.mul_(slope)).to(dtype)


def _into_gradient_with_triton(
    logits: Tensor, targets: Tensor, transform: LogitTransform, vocabulary: VocabularyRange
) -> tuple[Tensor, Tensor]:
    from hyper_parallel.core.kernels.cross_entropy import overwrite_with_gradient, summarise

    columns, scale, cap = targets - vocabulary.start, float(transform.scale), transform.cap
    own_largest, total, picked = summarise(logits, columns, scale, cap)
    largest = vocabulary.max_over_ranks(own_largest.clone())
    picked, total = vocabulary.sum_over_ranks(torch.stack([picked, total * (own_largest - largest).exp()]))
    log_sum = largest + total.log()
    overwrite_with_gradient(logits, columns, log_sum, scale, cap)
    return (log_sum - picked).sum(), logits


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, summed in fp32."""
    if total is None:
        return times(left, right).float()
    return total.addmm_(left, right) if left.dtype == torch.float32 else total.add_(left @ right)


def _chunks(hidden: Tensor, size: int) -> list[slice]:
    """At least one, so that a rank without a labelled token has the same graph as the others."""
    return [slice(start, start + size) for start in range(0, max(len(hidden), 1), size)]
