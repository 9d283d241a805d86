"""Running a model's attention document by document, through transformers' interface for attention functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function

from hyper_parallel.batch import Batch
from hyper_parallel.core.attention.documents import Documents, attend_within
from hyper_parallel.core.attention.masks import MaskFunction, first_keys
from hyper_parallel.core.attention.tiles import Kernel
from hyper_parallel.core.kernels.attention import outruns_sdpa
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.errors import ModelError
from hyper_parallel.models.structure import configs_of
from hyper_parallel.models.transformers_private import attention_implementation, set_attention_implementation
from hyper_parallel.platform import get_platform

_NAME = "hyper_parallel_documents"
_UNCAPPED = "_uncapped"  # stands in for sdpa, which in older releases is given a soft cap and ignores it
_PASSED_THROUGH = ("position_ids", "cache_position", "position_embeddings")  # for other kernels, or other layers

_batch: ContextVar[Batch] = ContextVar("batch")


def uses_dense_masks(model: Any) -> bool:
    """Flash and flex attention, which a user may have chosen, need none."""
    return attention_implementation(model.config.get_text_config(decoder=True)) in ("sdpa", "eager")


@contextmanager
def attending_by_document(model: nn.Module, batch: Batch) -> Iterator[Batch]:
    """Gives `batch` as the model is to get it. Run its forward, and the backward that may repeat it, in the block."""
    earlier = _batch.set(batch)
    try:
        with attention_functions(model, _NAME, _attention_function, _mask_function):
            # With extras the model is given a mask, and so does not wait for the device to look for documents.
            yield replace(batch, position_ids=None, extras={"position_ids": batch.positions.contiguous()})
    finally:
        _batch.reset(earlier)


@contextmanager
def attention_functions(
    model: nn.Module, name: str, attend: Callable[..., Any], make_mask: Callable[..., Any]
) -> Iterator[None]:
    """This model alone calls these in place of its own."""
    for each in (name, name + _UNCAPPED):
        AttentionInterface.register(each, attend)
        AttentionMaskInterface.register(each, make_mask)
    before = [(config, attention_implementation(config)) for config in configs_of(model)]
    for config, own in before:
        set_attention_implementation(config, name + _UNCAPPED if own == "sdpa" else name)
    try:
        yield
    finally:
        for config, own in before:
            set_attention_implementation(config, own)


def kernel_for(module: Any, query: Tensor, scaling: float | None, softcap: float | None, dropout: float) -> Kernel:
    """From the arguments of one of those `attention_functions`."""
    if softcap is not None and attention_implementation(module.config).endswith(_UNCAPPED):
        softcap = None
    return Kernel(query.size(-1) ** -0.5 if scaling is None else scaling, softcap, dropout)


def unknown_operand(arguments: dict[str, Any]) -> str | None:
    """The first of an attention function's further arguments that would change its result, such as a bias."""
    for name, given in arguments.items():
        if name not in _PASSED_THROUGH and tensors_in(given):
            return name
    return None


def _mask_function(
    mask_function: MaskFunction = causal_mask_function,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    **_: Any,
) -> Documents | MaskFunction | None:
    """A mask that is not causal, a window or chunks stays as it is. Some models make masks that no layer uses."""
    batch = _batch.get()
    starts = batch.document_starts
    if mask_function is causal_mask_function:
        return Documents(starts) if batch.may_be_packed or outruns_sdpa(get_platform().device, dtype) else None
    firsts = first_keys(mask_function, starts.flatten())
    return Documents.seeing(firsts.view_as(starts), local_size) or mask_function


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is None:
        return sdpa_attention_forward(module, query, key, value, None, dropout, scaling, **others)
    if unknown_operand(others) or not isinstance(attention_mask, Documents):
        raise ModelError(
            f"The {unknown_operand(others) or 'mask'} that {type(module).__name__} gives its attention is not a usual "
            "one. Use data.packing=false and model.overrides.attn_implementation=eager."
        )
    kernel = kernel_for(module, query, scaling, softcap, dropout)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return attend_within(attention_mask, query, key, value, s_aux, kernel), None
