"""Cross-entropy from the head's input, a few tokens at a time, so that the full logits never exist."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# Each chunk adds to the whole gradient of the head. Accelerators need many tokens to hide that traffic.
_CHUNK_TOKENS = {"cpu": 256}
_CHUNK_TOKENS_ON_ACCELERATOR = 2048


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


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    vocabulary: VocabularyRange,
    chunk_size: int | None = None,
) -> Tensor:
    """The loss summed over `hidden`'s tokens, in fp32. `chunk_size` is by default the device's `chunk_tokens`."""
    device_type = hidden.device.type
    autocasts = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype, chunks = torch.get_autocast_dtype(device_type) if autocasts else weight.dtype, _chunks(hidden, chunk_size)
    with torch.autocast(device_type, enabled=False) if autocasts else nullcontext():
        operands = (hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return _LinearCrossEntropy.apply(*operands, targets, transform, vocabulary, chunks, torch.is_grad_enabled())


def recomputed_cross_entropy(
    hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, transform: LogitTransform
) -> Tensor:
    """The same for a `head` that is more than one product, at the cost of running it again in backward."""

    def chunk_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(transform(head(hidden[None])[0].float()), targets, reduction="sum")

    losses = [checkpoint(chunk_loss, hidden[chunk], targets[chunk], use_reentrant=False) for chunk in _chunks(hidden)]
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
        chunks: list[slice],
        with_gradients: bool,
    ) -> Tensor:
        for_hidden, for_weight, for_bias = (with_gradients and needed for needed in ctx.needs_input_grad[:3])
        loss = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if for_hidden else None
        d_weight = None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if for_bias else None
        for chunk in chunks:
            logits = transform(functional.linear(hidden[chunk], weight, bias).float())
            slope = transform.slope_at(logits)
            loss += _into_loss_gradient(logits, targets[chunk], vocabulary)
            d_logits = (logits if isinstance(slope, float) and slope == 1 else logits.mul_(slope)).to(weight.dtype)
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[chunk])
            if for_weight:
                d_weight = _add_product(d_weight, d_logits.T, hidden[chunk])
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
        if d_hidden is not None:
            d_hidden = vocabulary.sum_over_ranks(d_hidden)
        ctx.gradients = [None if each is None else each.to(weight.dtype) for each in (d_hidden, d_weight, d_bias)]
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # scaled in place, so a second backward must fail
        return *(None if each is None else each.mul_(d_loss) for each in gradients), None, None, None, None, None


def _into_loss_gradient(logits: Tensor, targets: Tensor, vocabulary: VocabularyRange) -> Tensor:
    """Return the summed loss, and overwrite `logits` with its gradient."""
    columns = (targets - vocabulary.start)[:, None]
    is_here = (columns >= 0) & (columns < logits.size(1))
    columns = columns * is_here
    logits -= vocabulary.max_over_ranks(logits.amax(1, keepdim=True))
    picked = logits.gather(1, columns) * is_here
    picked, total = vocabulary.sum_over_ranks(torch.stack([picked, logits.exp_().sum(1, keepdim=True)]))
    logits.div_(total).scatter_add_(1, columns, -is_here.float())
    return (total.log() - picked).sum()


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, summed in fp32."""
    if total is None:
        return left @ right
    return total.addmm_(left, right) if left.dtype == torch.float32 else total.float().add_(left @ right)


def chunk_tokens(device_type: str) -> int:
    return _CHUNK_TOKENS.get(device_type, _CHUNK_TOKENS_ON_ACCELERATOR)


def _chunks(hidden: Tensor, size: int | None = None) -> list[slice]:
    """At least one, so that a rank without a labelled token has the same graph as the others."""
    size = size or chunk_tokens(hidden.device.type)
    return [slice(start, start + size) for start in range(0, max(len(hidden), 1), size)]
