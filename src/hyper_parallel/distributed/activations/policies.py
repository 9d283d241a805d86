"""Which tensors are swapped, and which results selective recomputation keeps."""

from typing import Any

from torch import Tensor

from hyper_parallel.core.activation_memory import CheckpointPolicy

_LEAST_SWAPPED_BYTES = 2**20

# Batched products are left out: in attention without a fused kernel, they are as large as all the scores.
_PRODUCTS = (
    "aten::mm",
    "aten::addmm",
    "aten::_grouped_mm",
    "aten::_scaled_mm",
    "hyper_parallel::product",
    "mkldnn::_linear_pointwise",
)
_FUSED_ATTENTION = (
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_fused_attention_overrideable",
    "aten::_flash_attention_forward",
    "hyper_parallel::attend",
    "torch_attn::_varlen_attn",
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_varlen_forward",
    "npu::npu_fusion_attention",
)


def attention_swap_policy(tensor: Tensor) -> CheckpointPolicy:
    """Swap a tensor that requires grad, has two or more dimensions, covers its storage and is at least 1 MiB."""
    return large_tensor_policy(tensor) if tensor.requires_grad else CheckpointPolicy.MUST_SAVE


def large_tensor_policy(tensor: Tensor) -> CheckpointPolicy:
    """By size and storage alone, for what never requires grad: the saves of compiled regions, and kept results."""
    is_large = tensor.ndim >= 2 and tensor.nbytes >= _LEAST_SWAPPED_BYTES
    return CheckpointPolicy.MUST_SWAP if is_large and _covers_storage(tensor) else CheckpointPolicy.MUST_SAVE


def selective_policy(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    """Keep what is slow to compute."""
    return _keep_if(operator.name() in _PRODUCTS or operator.name() in _FUSED_ATTENTION)


def products_policy(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    """For ring attention, whose fused kernels each give one of many partial outputs."""
    return _keep_if(operator.name() in _PRODUCTS)


def _keep_if(is_kept: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.MUST_RECOMPUTE


def _covers_storage(tensor: Tensor) -> bool:
    """An expanded view may have as many elements as its storage, and still show only a part of it."""
    is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not is_expanded and tensor.nbytes == tensor.untyped_storage().nbytes()
