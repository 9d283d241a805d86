"""Gradient clipping by the norm of the whole model."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.linalg import vector_norm

from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.dtensor.layout import layout_of, placed_gradient
from hyper_parallel.core.fully_shard.api import hsdp_sync_stream
from hyper_parallel.core.torch_private import local_of, norm_each, scale_each
from hyper_parallel.errors import ConfigError, RunError
from hyper_parallel.platform import get_platform

_RUN_LENGTH = 1024
_EPSILON = 1e-6  # torch's

pipelines_by_hand: WeakKeyDictionary[nn.Module, ProcessGroup] = WeakKeyDictionary()
"""The modules that a script has made stages of, whose parameters have no `Staging`."""


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients in place to a norm of at most `max_norm`, and return the norm from before.

    Call it on every rank. Replicated values count once, and the parameters may be on different meshes.
    A `max_norm` of infinity only measures.
    """
    hsdp_sync_stream()
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = {param: local_of(each) for param in parameters if (each := placed_gradient(param)) is not None}
    pipelines = {staging.pipeline: None for param in parameters if (staging := layout_of(param).staging)}
    for stage, pipeline in pipelines_by_hand.items():
        if not set(stage.parameters()).isdisjoint(parameters):
            pipelines[pipeline] = None
    norm = _norm(gradients, float(norm_type), tuple(pipelines))
    if error_if_nonfinite and not norm.isfinite():
        raise RunError(f"The gradients have norm {norm.item()}, so they cannot be clipped.")
    if math.isfinite(max_norm):
        factor = (max_norm / (norm + _EPSILON)).clamp(max=1.0)
        for device in {gradient.device for gradient in gradients.values()}:
            # On the host the factor is at hand, and a pass over memory is worth skipping.
            if device.type != "cpu" or factor != 1:
                scale_each([g for g in gradients.values() if g.device == device], factor.to(device))
    return norm


def clip_factor(norm: float, max_norm: float) -> float:
    """What `clip_grad_norm_` would multiply the gradients by."""
    return min(1.0, max_norm / (norm + _EPSILON))


def clip_factor_on_device(norm: Tensor, max_norm: float) -> Tensor:
    """In fp64, as on the host."""
    return (max_norm / (norm.double() + _EPSILON)).clamp(max=1.0)


def _norm(gradients: dict[Tensor, Tensor], order: float, pipelines: tuple[ProcessGroup, ...]) -> Tensor:
    if not order > 0:
        raise ConfigError(f"norm_type={order} is not supported. Use a positive number or inf.")
    split_alike: defaultdict[tuple[Any, torch.device], list[Tensor]] = defaultdict(list)
    for param, gradient in gradients.items():
        layout = layout_of(param)
        if layout.staging is None or layout.staging.is_first_holder:
            split_alike[layout.split_over, gradient.device] += layout.primary_parts(gradient)
    parts = []
    for (groups, device), shards in split_alike.items():
        norms = [torch.zeros((), device=device), *_norm_each([s for s in shards if s.numel()], order)]
        parts.append(_combined(norms, order, groups))
    parts = parts or [torch.zeros(())]
    # Stages must use one backend, even if one of them has no gradient on the accelerator.
    device = get_platform().device if pipelines else parts[0].device
    return _combined([part.to(device) for part in parts], order, pipelines)


def _combined(norms: list[Tensor], order: float, groups: tuple[ProcessGroup, ...]) -> Tensor:
    """The norm of all that the ranks of `groups` have the `norms` of."""
    stacked = torch.stack(norms)
    if not math.isinf(order):
        return reduce_over(stacked.pow(order).sum(), groups).pow(1 / order)
    # A backend's maximum may drop a NaN, so that travels as a flag.
    largest, any_nan = reduce_over(torch.stack([stacked.max(), stacked.isnan().any()]), groups, ReduceOp.MAX)
    return largest.masked_fill(any_nan > 0, math.nan)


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
