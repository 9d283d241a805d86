"""Taking over a model's attention, through transformers' interface for attention functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hyper_parallel.core.attention.tiles import Kernel
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.models.structure import configs_of
from hyper_parallel.models.transformers_private import attention_implementation, set_attention_implementation

_UNCAPPED = "_uncapped"  # stands in for sdpa, which in older releases is given a soft cap and ignores it
_PASSED_THROUGH = ("position_ids", "cache_position", "position_embeddings", "labels")  # for other kernels or layers


def attention_kernel(stock: Any) -> str:
    """Of the language model, such as `sdpa`."""
    return attention_implementation(stock.config.get_text_config(decoder=True))


def uses_dense_masks(stock: Any) -> bool:
    """Flash and flex attention, which a user may have chosen, need none."""
    return attention_kernel(stock) in ("sdpa", "eager")


@contextmanager
def attention_functions(
    model: nn.Module, name: str, attend: Callable[..., Any], make_mask: Callable[..., Any]
) -> Iterator[None]:
    """This model alone calls these in place of its own."""
    name = f"hyper_parallel_{name}"
    for each in (name, name + _UNCAPPED):
        AttentionInterface.register(each, attend)
        AttentionMaskInterface.register(each, make_mask)
    before = [(config, attention_implementation(config)) for config in configs_of(model, with_towers=False)]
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
