"""Each token's log-probability and entropy. Their gradients are not known yet, so backward makes the logits again."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.models.heads.chunks import (
    LOG_OF_NOTHING,
    HeadGradients,
    LogitTransform,
    VocabularyRange,
    cast_alike,
    chunks_of,
    logits_of,
)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    vocabulary: VocabularyRange,
    chunk_tokens: int,
    with_entropy: bool,
) -> dict[str, Tensor]:
    """In fp32, by their names among the outputs."""
    with cast_alike(hidden, weight, bias) as operands:
        logprobs, entropy = _LinearLogprobs.apply(*operands, targets, transform, vocabulary, chunk_tokens, with_entropy)
    return {"logprobs": logprobs, "entropy": entropy} if with_entropy else {"logprobs": logprobs}


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        vocabulary: VocabularyRange,
        chunk_tokens: int,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        chunks = chunks_of(hidden, chunk_tokens)
        by_chunk = [
            _summary(transform(logits_of(hidden[each], weight, bias).float()), targets[each], vocabulary, with_entropy)
            for each in chunks
        ]
        logprobs, entropy, log_sums = (torch.cat(parts)[:, 0] for parts in zip(*by_chunk, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, log_sums)
        ctx.settings = transform, vocabulary, chunks, with_entropy
        return logprobs.clone(), entropy.clone()

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        """A logit's slope is `one_hot - p` for the log-probability, and `-p * (log p + entropy)` for the entropy."""
        hidden, weight, bias, targets, entropy, log_sums = ctx.saved_tensors
        transform, vocabulary, chunks, with_entropy = ctx.settings
        gradients = HeadGradients(hidden, weight, ctx.needs_input_grad[:3])
        for chunk in chunks:
            logits = transform(logits_of(hidden[chunk], weight, bias).float())
            slope, (columns, is_here) = transform.slope_at(logits), vocabulary.own_columns(targets[chunk], len(weight))
            logits -= log_sums[chunk, None]
            factor = -d_logprobs[chunk, None]
            if with_entropy:
                factor = (
                    (logits + entropy[chunk, None])
                    .clamp_(min=LOG_OF_NOTHING)
                    .mul_(-d_entropy[chunk, None])
                    .add_(factor)
                )
            logits.exp_().mul_(factor).scatter_add_(1, columns, d_logprobs[chunk, None] * is_here)
            gradients.add(chunk, (logits if transform == LogitTransform() else logits.mul_(slope)).to(weight.dtype))
            del logits, factor, slope
        return *gradients.finish(vocabulary), None, None, None, None, None


def _summary(
    logits: Tensor, targets: Tensor, vocabulary: VocabularyRange, with_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probability, the entropy and the logsumexp, each `[tokens, 1]`. It overwrites `logits`."""
    columns, is_here = vocabulary.own_columns(targets, logits.size(1))
    largest = vocabulary.max_over_ranks(logits.amax(1, keepdim=True))
    picked = logits.sub_(largest).gather(1, columns).masked_fill_(~is_here, 0)
    total = logits.exp_().sum(1, keepdim=True)
    spread = torch.special.entr(logits, out=logits).sum(1, keepdim=True) if with_entropy else torch.zeros_like(total)
    picked, total, spread = vocabulary.sum_over_ranks(torch.stack([picked, total, spread]))
    return picked - total.log(), spread / total + total.log(), largest + total.log()
