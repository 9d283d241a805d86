"""The divergence between a teacher's distribution and the model's, a chunk at a time from both heads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.models.heads.chunks import (
    LOG_OF_NOTHING,
    HeadGradients,
    LogitTransform,
    VocabularyRange,
    cast_alike,
    chunks_of,
    logits_of,
)

_BANNED = -1e20
CACHED_LOGITS = 2**17  # a few tensors of this size fit a core's own cache

Weights = tuple[Tensor, Tensor]
"""Each token's gradient of its divergence and of its log-probability, both `[tokens, 1]`."""


@dataclass(frozen=True)
class Divergence:
    """The generalised JSD of GKD (Agarwal et al., 2024). At `beta` 0 it is the forward KL, and at 1 the reverse."""

    beta: float = 0.0
    temperature: float = 1.0
    cross_entropy_weight: float | None = None
    """If the loss is known to be a multiple of `lerp(divergence.sum(), -logprobs.sum(), cross_entropy_weight)`.

    The gradient is then computed in forward, while each chunk's logits are at hand.
    """


@dataclass(frozen=True)
class Teacher:
    """A teacher's predictions for the labelled tokens of one forward."""

    divergence: Divergence
    logits: Callable[[slice, slice], Tensor]
    """For some of the tokens and a range of the vocabulary, in a new tensor. It is short where the teacher's ends."""
    transform: LogitTransform = field(default_factory=LogitTransform)
    has_all_tokens: bool = True
    """Of the model's head. If not, both distributions are over those that it has."""

    def divergence_from(self, logits: Tensor, chunk: slice) -> Tensor:
        """By autograd, for the model's `logits` over the whole vocabulary."""
        with torch.no_grad():
            taught = self.transform(self.logits(chunk, slice(0, logits.size(1))).float())
        beta, temperature = self.divergence.beta, self.divergence.temperature
        log_q, log_p = (
            (each / temperature).log_softmax(1).clamp(min=LOG_OF_NOTHING)
            for each in (logits[:, : taught.size(1)], taught)
        )
        if beta in (0, 1):
            return _kl(log_q, log_p) if beta else _kl(log_p, log_q)
        log_m = _log_of_mixture(log_q.exp(), log_p.exp(), beta)
        return _kl(log_q, log_m).lerp(_kl(log_p, log_m), beta)


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    vocabulary: VocabularyRange,
    chunk_tokens: int,
    teacher: Teacher,
    with_logprobs: bool,
    may_keep_gradient: bool,
) -> dict[str, Tensor]:
    """In fp32, by their names among the outputs. `logprobs` are at temperature 1."""
    is_known = may_keep_gradient and torch.is_grad_enabled() and teacher.divergence.cross_entropy_weight is not None
    formula = _Formula(targets, transform, vocabulary, chunk_tokens, teacher, with_logprobs)
    with cast_alike(hidden, weight, bias) as operands:
        divergence, logprobs = _LinearDivergence.apply(*operands, formula, is_known)
    return {"divergence": divergence, "logprobs": logprobs} if with_logprobs else {"divergence": divergence}


class _LinearDivergence(torch.autograd.Function):
    """If the gradient `is_known` but for a factor, backward only scales it. Else it makes both heads' logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, formula: "_Formula", is_known: bool
    ) -> tuple[Tensor, Tensor]:
        weights, ctx.formula = None, None if is_known else formula
        if is_known:
            share, ones = (
                formula.teacher.divergence.cross_entropy_weight or 0.0,
                hidden.new_ones(len(hidden), 1).float(),
            )
            weights = ones, ones * (-share / (1 - share))
        else:
            ctx.save_for_backward(hidden, weight, bias)
        divergence, logprobs, ctx.gradients = formula.through(hidden, weight, bias, weights, ctx.needs_input_grad)
        return divergence, logprobs

    @staticmethod
    def backward(ctx: Any, d_divergence: Tensor, d_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.formula:
            weights = d_divergence[:, None], d_logprobs[:, None]
            return *ctx.formula.through(*ctx.saved_tensors, weights, ctx.needs_input_grad)[2], None, None
        gradients = vars(ctx).pop("gradients")  # scaled in place, so a second backward must fail
        return *(None if each is None else each.mul_(d_divergence[:1].sum()) for each in gradients), None, None


class _Distribution(NamedTuple):
    logs: Tensor
    probabilities: Tensor


@dataclass(frozen=True)
class _Formula:
    targets: Tensor
    transform: LogitTransform
    vocabulary: VocabularyRange
    chunk_tokens: int
    teacher: Teacher
    with_logprobs: bool

    def through(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, weights: Weights | None, needed: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Each token's divergence and log-probability, and with `weights` the `needed` gradients of the first three."""
        gradients = HeadGradients(hidden, weight, [weights is not None and each for each in needed[:3]])
        found, start = hidden.new_zeros(2, len(hidden), 1, dtype=torch.float32), self.vocabulary.start
        # The products want many tokens at once. On a CPU, the passes between them are faster on a few.
        few = max(1, CACHED_LOGITS // len(weight))
        size = few if hidden.is_cpu and self.vocabulary == VocabularyRange() else self.chunk_tokens
        for chunk in chunks_of(hidden, self.chunk_tokens):
            logits = logits_of(hidden[chunk], weight, bias)
            taught = self.teacher.logits(chunk, slice(start, start + len(weight)))
            logits = logits if bias is None else finite(logits)
            for rows in chunks_of(logits, size):
                own_weights = weights and (weights[0][chunk][rows], weights[1][chunk][rows])
                self._of_rows(
                    logits[rows], taught[rows], self.targets[chunk][rows], own_weights, found[:, chunk][:, rows]
                )
            del taught
            gradients.add(chunk, logits)
            del logits
        return found[0, :, 0].clone(), found[1, :, 0].clone(), gradients.finish(self.vocabulary)

    def _of_rows(self, raw: Tensor, taught: Tensor, targets: Tensor, weights: Weights | None, found: Tensor) -> None:
        """Fills `found`, and overwrites `raw`, the head's output: if there are `weights`, with its gradient."""
        temperature, common = self.teacher.divergence.temperature, taught.size(1)
        logits, taught = self.transform(raw.float()), self.teacher.transform(taught.float())
        slope = self.transform.slope_at(logits) if weights else 1.0
        is_shared = temperature == 1 and self.teacher.has_all_tokens
        plain = self._distribution(logits if is_shared else logits.clone()) if self.with_logprobs else None
        if temperature != 1:
            logits, taught = logits.div_(temperature), taught.div_(temperature)
        if common < logits.size(1):
            logits[:, common:] = _BANNED
            taught = functional.pad(taught, (0, logits.size(1) - common), value=_BANNED)
        student = plain if plain and is_shared else self._distribution(logits)
        if plain:
            columns, is_here = self.vocabulary.own_columns(targets, logits.size(1))
            found[1] = self.vocabulary.sum_over_ranks(plain.logs.gather(1, columns) * is_here)
        found[0], gradient = self._divergence(student, self._distribution(taught), weights is not None)
        if not weights:
            return
        gradient.mul_(weights[0] * self._scale_of_slope)
        if plain:
            gradient.addcmul_(plain.probabilities, weights[1], value=-1).scatter_add_(1, columns, weights[1] * is_here)
        raw.copy_(gradient if self.transform == LogitTransform() else gradient.mul_(slope))

    def _distribution(self, logits: Tensor) -> _Distribution:
        """It may overwrite `logits`."""
        if self.vocabulary == VocabularyRange():
            logs = logits.log_softmax(1)
            return _Distribution(logs, torch.exp(logs, out=logits))
        logits -= self.vocabulary.max_over_ranks(logits.amax(1, keepdim=True))
        total = self._sum(unscaled := logits.exp())
        return _Distribution(logits.sub_(total.log()), unscaled.div_(total))

    def _divergence(self, student: _Distribution, teacher: _Distribution, with_slope: bool) -> tuple[Tensor, Tensor]:
        """And its slope by the student's logits, short of `_scale_of_slope`. Of the four, only `q` stays as it is."""
        beta, (log_q, q), (log_p, p) = self.teacher.divergence.beta, student, teacher
        if beta == 0:
            kl = self._sum(log_p.sub_(log_q).mul_(p))
            return kl, torch.sub(q, p, out=p) if with_slope else p
        log_m = log_p if beta == 1 else _log_of_mixture(q, p, beta)
        kl = self._sum(terms := log_q.sub_(log_m).mul_(q))
        divergence = kl if beta == 1 else kl.lerp(self._sum(log_p.sub_(log_m).mul_(p)), beta)
        return divergence, terms.addcmul_(q, kl, value=-1) if with_slope else terms

    @property
    def _scale_of_slope(self) -> float:
        return (1 - self.teacher.divergence.beta or 1) / self.teacher.divergence.temperature

    def _sum(self, terms: Tensor) -> Tensor:
        return self.vocabulary.sum_over_ranks(terms.sum(1, keepdim=True))


def finite(logits: Tensor) -> Tensor:
    """A copy. A bias or a mask may ban a token with `-inf`, and `0 * -inf` is not a number."""
    return logits.clamp(min=_BANNED)


def _kl(logs: Tensor, other_logs: Tensor) -> Tensor:
    return (logs.exp() * (logs - other_logs)).sum(1)


def _log_of_mixture(q: Tensor, p: Tensor, beta: float) -> Tensor:
    return q.lerp(p, beta).clamp_(min=torch.finfo(torch.float32).tiny).log_()
