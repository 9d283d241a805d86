"""From the hidden states of the labelled tokens to the outputs that an objective needs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hyper_parallel.models.heads.chunks import (
    LOG_OF_NOTHING,
    LogitTransform,
    VocabularyRange,
    chunk_tokens,
    chunks_of,
)
from hyper_parallel.models.heads.cross_entropy import Chunking, linear_cross_entropy
from hyper_parallel.models.heads.divergence import Teacher, linear_divergence
from hyper_parallel.models.heads.logprobs import linear_logprobs

HeadOutputs = dict[str, Tensor]
"""By the names that an objective `needs`. Each has an entry for each labelled token, or is their sum.

Only `values` are of all tokens, as `[rows, length]`: under `cp`, a token and the one that predicts it may be apart.
"""


@dataclass(frozen=True)
class Head:
    """It works in chunks, so the full logits never exist."""

    transform: LogitTransform = field(default_factory=LogitTransform)
    vocabulary: VocabularyRange = field(default_factory=VocabularyRange)
    waits_long_for_backward: bool = False
    """Then the head runs again in backward, in place of keeping its gradient until then."""
    chunking: Chunking | None = None
    """Of the cross-entropy. Like `device_type`, it is for a trace that has no device to go by."""
    device_type: str | None = None

    def linear(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        needs: Collection[str],
        teacher: Teacher | None = None,
    ) -> HeadOutputs:
        """`hidden` is `[tokens, features]`, and `weight` this rank's range of the vocabulary."""
        settings = targets, self.transform, self.vocabulary
        if "cross_entropy" not in needs:
            outputs, arguments = HeadOutputs(), (hidden, weight, bias, *settings, self._chunk_tokens(hidden))
            if teacher:
                outputs |= linear_divergence(*arguments, teacher, "logprobs" in needs, not self.waits_long_for_backward)
            if not teacher or "entropy" in needs:
                outputs = linear_logprobs(*arguments, "entropy" in needs) | outputs
            return {name: outputs[name] for name in needs}

        def cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return linear_cross_entropy(hidden, weight, bias, *settings, self.chunking)

        recomputes = self.waits_long_for_backward and hidden.requires_grad
        run = partial(checkpoint, cross_entropy, use_reentrant=True) if recomputes else cross_entropy
        return {"cross_entropy": run(hidden, weight, bias)}

    def recomputed(
        self,
        hidden: Tensor,
        layer: Callable[[Tensor], Tensor],
        targets: Tensor,
        needs: Collection[str],
        teacher: Teacher | None = None,
    ) -> HeadOutputs:
        """For a `layer` that is more than one product, at the cost of running it again in backward."""

        def of_chunk(hidden: Tensor, chunk: slice) -> HeadOutputs:
            logits = self.transform(layer(hidden[None])[0].float())
            return outputs_of_logits(logits, targets[chunk], needs, teacher, chunk)

        chunks = chunks_of(hidden, self._chunk_tokens(hidden))
        parts = [checkpoint(of_chunk, hidden[each], each, use_reentrant=False) for each in chunks]
        if "cross_entropy" in needs:
            return {"cross_entropy": torch.stack([each["cross_entropy"] for each in parts]).sum()}
        return {name: torch.cat([each[name] for each in parts]) for name in needs}

    def _chunk_tokens(self, hidden: Tensor) -> int:
        return chunk_tokens(self.device_type or hidden.device.type)


def is_one_product(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is nn.Linear.forward


def outputs_of_logits(
    logits: Tensor, targets: Tensor, needs: Collection[str], teacher: Teacher | None = None, chunk: slice | None = None
) -> HeadOutputs:
    """From `[tokens, vocabulary]`: all of the tokens that the `teacher` has, or a `chunk`."""
    outputs = {"logits": logits.float()}
    if teacher:
        outputs["divergence"] = teacher.divergence_from(outputs["logits"], chunk or slice(None))
    if "cross_entropy" in needs:
        outputs["cross_entropy"] = functional.cross_entropy(outputs["logits"], targets, reduction="sum")
    if "logprobs" in needs or "entropy" in needs:
        logprobs = outputs["logits"].log_softmax(1)
        outputs["logprobs"] = logprobs.gather(1, targets[:, None])[:, 0]
    if "entropy" in needs:
        outputs["entropy"] = -(logprobs.exp() * logprobs.clamp(min=LOG_OF_NOTHING)).sum(1)
    return {name: outputs[name] for name in needs}
