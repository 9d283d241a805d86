"""The fast kernels of attention, each with its comparison with one dense softmax in fp32."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyper_parallel.core import flash_private, torch_private
from hyper_parallel.core.kernels.comparison import IN_16_BITS, IN_FP32, Comparison, random_tensors
from hyper_parallel.core.kernels.verdicts import FastKernel, disabled_names
from hyper_parallel.platform import get_platform

_DOCUMENTS = (1, 37, 270, 2, 129)  # shorter and longer than the kernels' blocks, and no multiple of them
_PREFIXES = (0, 0, 0, 150, 61)  # keys before a document's own, as a pair's second answer has
_WINDOW, _KEY_HEADS = 19, 2
_QUERIES, _KEYS = 141, 270
_OF_A_MEAN = 0.05  # over 5 of its standard errors
_RESULTS = ("output", "gradient of the query", "gradient of the key", "gradient of the value")

_Forward = Callable[..., tuple[Tensor, Tensor, Tensor]]
_Backward = Callable[..., Sequence[Tensor]]


class AttentionCase(NamedTuple):
    dtype: torch.dtype
    width: int
    group: int = 2
    """Query heads for each key head."""
    has_dropout: bool = False

    def __str__(self) -> str:
        dtype, dropout = str(self.dtype).removeprefix("torch."), ", with dropout" if self.has_dropout else ""
        return f"{dtype}, heads of {self.width} in groups of {self.group}{dropout}"

    @property
    def suit_flash(self) -> bool:
        return self.dtype.itemsize == 2 and self.width % 8 == 0 and self.width <= 256


@dataclass(frozen=True)
class VarlenKernel(FastKernel):
    """Causal attention within all documents of a sequence, in one launch. Queries and keys have their own bounds."""

    forward: _Forward
    backward: _Backward


def fastest_varlen(device: torch.device, heads: AttentionCase) -> VarlenKernel | None:
    kernels = [FLASH_2] if heads.has_dropout else VARLEN
    return next((kernel for kernel in kernels if kernel.runs_on(device, heads)), None)


def outruns_sdpa(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a newer kernel than the FlashAttention 2 behind SDPA has passed its check. It checks nothing."""
    return dtype.itemsize == 2 and (FLASH_4.has_passed_on(device) or FLASH_3.has_passed_on(device))


def _compare_varlen(
    forward: _Forward, backward: _Backward, device: torch.device, heads: AttentionCase
) -> Iterator[Comparison]:
    keys = [own + prefix for own, prefix in zip(_DOCUMENTS, _PREFIXES, strict=True)]
    d_output, *operands = _operands(device, heads, sum(_DOCUMENTS), sum(keys))
    bounds = [
        torch.tensor(list(accumulate(each, initial=0)), dtype=torch.int32, device=device) for each in (_DOCUMENTS, keys)
    ]
    for window in (None, _WINDOW):
        options = *bounds, max(keys), window, _scale(heads), 0.0
        output, log_sum, random_state = forward(operands, *options)
        gradients = backward([d_output, *operands, output, log_sum], *options, random_state)
        blocks = (
            torch.ones(own, own + prefix, dtype=torch.bool, device="cpu")
            .tril(prefix)
            .triu(prefix + 1 - (window or sum(keys)))
            for own, prefix in zip(_DOCUMENTS, _PREFIXES, strict=True)
        )
        is_seen = torch.block_diag(*blocks).to(device)
        yield from _against_dense([output, *gradients], log_sum, d_output, operands, is_seen, heads)
    if heads.has_dropout:
        options = *bounds, max(keys), None, _scale(heads), 0.25
        with get_platform(device.type).seeded(0):
            output, log_sum, random_state = forward(operands, *options)
            of_ones, *_ = forward([*operands[:2], torch.ones_like(operands[2])], *options)
        yield Comparison("mean under dropout", of_ones.float().mean(), of_ones.new_ones(()), _OF_A_MEAN)
        # The output is linear in the values, so these sums are equal only if backward drops what forward dropped.
        *_, d_value = backward([output, *operands, output, log_sum], *options, random_state)
        sums = (d_value.float() * operands[2]).sum(), output.float().square().sum()
        yield Comparison("gradient under dropout", *sums, IN_16_BITS)


def _compare_tiles(device: torch.device, heads: AttentionCase) -> Iterator[Comparison]:
    for is_causal, queries in ((True, _KEYS), (False, _QUERIES)):
        d_output, *operands = tensors = _operands(device, heads, queries, _KEYS)
        _, query, key, value = by_head = [each.transpose(0, 1)[None] for each in tensors]
        output, log_sum = torch_private.fused_attention(query, key, value, is_causal, _scale(heads))
        gradients = torch_private.fused_attention_backward([*by_head, output, log_sum], is_causal, _scale(heads))
        is_seen = torch.ones(queries, _KEYS, dtype=torch.bool, device=device).tril(0 if is_causal else _KEYS)
        results = [each[0].transpose(0, 1) for each in (output, *gradients)]
        yield from _against_dense(results, log_sum[0], d_output, operands, is_seen, heads)


def _compare_sdpa(device: torch.device, heads: AttentionCase) -> Iterator[Comparison]:
    """As transformers calls it: causal with grouped heads, or with a mask and repeated heads."""
    d_output, *operands = _operands(device, heads, _KEYS, _KEYS)
    causal = torch.ones(_KEYS, _KEYS, dtype=torch.bool, device=device).tril()
    without_cudnn = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    attend = without_cudnn(partial(functional.scaled_dot_product_attention, scale=_scale(heads)))
    for is_seen in (causal, causal.triu(1 - _WINDOW)):
        leaves = [each.clone().requires_grad_() for each in operands]
        query, key, value = (each.transpose(0, 1)[None] for each in leaves)
        if is_seen is causal:
            output = attend(query, key, value, is_causal=True, enable_gqa=True)
        else:
            key, value = (each.repeat_interleave(heads.group, 1) for each in (key, value))
            output = attend(query, key, value, attn_mask=is_seen)
        output = output[0].transpose(0, 1)
        yield from _against_dense(_with_gradients(output, leaves, d_output), None, d_output, operands, is_seen, heads)


def _operands(device: torch.device, heads: AttentionCase, queries: int, keys: int) -> list[Tensor]:
    """The output's gradient, the query, key and value, as `[tokens, heads, features]`."""
    of_query, of_key = (queries, _KEY_HEADS * heads.group, heads.width), (keys, _KEY_HEADS, heads.width)
    return random_tensors(device, heads.dtype, of_query, of_query, of_key, of_key)


def _scale(heads: AttentionCase) -> float:
    return 1.25 * heads.width**-0.5  # not the kernels' default


def _against_dense(
    results: Sequence[Tensor],
    log_sum: Tensor | None,
    d_output: Tensor,
    operands: Sequence[Tensor],
    is_seen: Tensor,
    heads: AttentionCase,
) -> Iterator[Comparison]:
    leaves = [each.detach().float().requires_grad_() for each in operands]
    query, key, value = (each.transpose(0, 1) for each in leaves)
    key, value = (each.repeat_interleave(heads.group, 0) for each in (key, value))
    scores = (query @ key.mT * _scale(heads)).masked_fill(~is_seen, -torch.inf)
    expected = _with_gradients((scores.softmax(-1) @ value).transpose(0, 1), leaves, d_output.float())
    if log_sum is not None:
        yield Comparison("log-sum-exp", log_sum, scores.detach().logsumexp(-1), IN_FP32)
    for what, fast, plain in zip(_RESULTS, results, expected, strict=True):
        yield Comparison(what, fast, plain, IN_16_BITS)


def _with_gradients(output: Tensor, leaves: Sequence[Tensor], d_output: Tensor) -> list[Tensor]:
    # On this thread: autograd's own may be the one that waits for this check.
    with torch.autograd.set_multithreading_enabled(False):
        return [output.detach(), *torch.autograd.grad(output, leaves, d_output)]


def _flash_obstacle(device: torch.device) -> str | None:
    return "it needs compute capability 8 or more" if torch.cuda.get_device_capability(device)[0] < 8 else None


def _flash_2_obstacle(device: torch.device) -> str | None:
    return "ROCm lays its log-sum-exp out differently" if torch.version.hip else _flash_obstacle(device)


def _flash_3_obstacle(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] != 9:
        return "it is for compute capability 9"
    return None if find_spec(flash_private.FLASH_3) else "flash-attn-3 is not installed"


def _flash_4_obstacle(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return "it is for compute capability 9 and 10"
    if not _flash_3_obstacle(device) and FLASH_3.name not in disabled_names():
        return "FlashAttention 3 serves this card, and needs no compiling"
    # By its distribution: FlashAttention 2 ships an early copy of the same modules.
    return None if any(distributions(name="flash-attn-4")) else "flash-attn-4 is not installed"


def _varlen(
    name: str, obstacle: Callable[[torch.device], str | None], forward: _Forward, backward: _Backward
) -> VarlenKernel:
    return VarlenKernel(name, obstacle, partial(_compare_varlen, forward, backward), forward, backward)


FLASH_4 = _varlen("flash_attention_4", _flash_4_obstacle, flash_private.flash_4, flash_private.flash_4_backward)
FLASH_3 = _varlen("flash_attention_3", _flash_3_obstacle, flash_private.flash_3, flash_private.flash_3_backward)
FLASH_2 = _varlen(
    "flash_attention_2", _flash_2_obstacle, torch_private.varlen_attention, torch_private.varlen_attention_backward
)
VARLEN = FLASH_4, FLASH_3, FLASH_2
"""The fastest first."""
FLASH_TILES = FastKernel("flash_attention_tiles", _flash_obstacle, _compare_tiles)
SDPA = FastKernel("fused_sdpa", lambda _: None, _compare_sdpa)
