"""Gradient clipping by the norm of the whole model."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.linalg import vector_norm

from hyper_parallel.core.collectives import reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.fully_shard.api import hsdp_sync_stream
from hyper_parallel.core.torch_private import local_of, norm_each, scale_each
from hyper_parallel.errors import ConfigError, RunError

_RUN_LENGTH = 1024


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients in place to a norm of at most `max_norm`, and return the norm from before.

    Call it on every rank. Replicated values count once, and the parameters may be on different meshes.
    A `max_norm` of infinity only measures.
    """
    hsdp_sync_stream()
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = {param: local_of(param.grad) for param in parameters if param.grad is not None}
    norm = _norm(gradients, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RunError(f"The gradients have norm {norm.item()}, so they cannot be clipped.")
    if math.isfinite(max_norm):
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for device in {gradient.device for gradient in gradients.values()}:
            # On the host the factor is at hand, and a pass over memory is worth skipping.
            if device.type != "cpu" or factor != 1:
                scale_each([g for g in gradients.values() if g.device == device], factor.to(device))
    return norm


def _norm(gradients: dict[Tensor, Tensor], order: float) -> Tensor:
    if not order > 0:
        raise ConfigError(f"norm_type={order} is not supported. Use a positive number or inf.")
    is_max = math.isinf(order)
    split_alike: defaultdict[tuple[Any, torch.device], list[Tensor]] = defaultdict(list)
    for param, gradient in gradients.items():
        layout = layout_of(param)
        split_alike[layout.split_over, gradient.device] += layout.primary_parts(gradient)
    parts = []
    for (groups, device), shards in split_alike.items():
        norms = torch.stack([torch.zeros((), device=device), *_norm_each([s for s in shards if s.numel()], order)])
        if is_max:
            # A backend's maximum may drop a NaN, so that travels as a flag.
            largest, any_nan = reduce_over(torch.stack([norms.max(), norms.isnan().any()]), groups, ReduceOp.MAX)
            parts.append(largest.masked_fill(any_nan > 0, math.nan))
        else:
            parts.append(reduce_over(norms.pow(order).sum(), groups))
    if not parts:
        return torch.zeros(())
    whole = torch.stack([part.to(parts[0].device) for part in parts])
    return whole.max() if is_max else whole.sum().pow(1 / order)


def _norm_each(shards: list[Tensor], order: float) -> list[Tensor]:
    norms: list[Tensor] = []
    for dtype in dict.fromkeys(shard.dtype for shard in shards):
        wide = torch.promote_types(dtype, torch.float32)
        alike = [shard for shard in shards if shard.dtype == dtype]
        norms += [_norm_on_host(s, order, wide) for s in alike] if alike[0].is_cpu else norm_each(alike, order, wide)
    return [norm.float() for norm in norms]


def _norm_on_host(tensor: Tensor, order: float, dtype: torch.dtype) -> Tensor:
    # torch's CPU norm keeps one running sum, which can be tenths of a percent short for an embedding.
    flat = tensor.reshape(-1)
    in_runs, rest = flat.tensor_split([len(flat) // _RUN_LENGTH * _RUN_LENGTH])
    run_norms = vector_norm(in_runs.view(-1, _RUN_LENGTH), order, dim=1, dtype=dtype)
    return vector_norm(torch.cat([run_norms.double(), rest.double()]), order)
