"""Regions that are one module: fused experts, the embedding, the head, and layers that a user splits alone."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.distributed.plan import Region, RegionKind
from hyper_parallel.distributed.planning.tensor.measure import NotUnderstoodError
from hyper_parallel.models.analysis import Dataflow
from hyper_parallel.models.projections import Projection, as_projection
from hyper_parallel.models.transformers_private import gate_of_experts

_GROUPED_PRODUCT_ALIGNMENT = 16  # bytes


def lone_projection(projection: Projection, kind: RegionKind, ranks: int) -> Region:
    is_row = kind == "row"
    if is_row and not projection.can_split_inputs:
        raise NotUnderstoodError("its adapter cannot be split by its inputs")
    length = projection.in_features if is_row else projection.out_features
    dims = projection.input_dims() if is_row else projection.output_dims()
    named = dict(projection.module.named_parameters())
    return Region(
        kind,
        splits={name: _chunks(dims[param], length, ranks) for name, param in named.items() if param in dims},
        partial=tuple(name for name, p in named.items() if p not in dims and p is not projection.base.bias),
    )


def experts_region(experts: Any, dtype: torch.dtype, ranks: int) -> Region:
    """Every rank gets a part of each expert's inner features."""
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    if {name for name, _ in experts.named_parameters()} != {up_name, "down_proj"}:
        raise NotUnderstoodError("its experts have biases or norms")
    up_dim, down_dim = (2, 1) if experts.is_transposed else (1, 2)
    inner = _chunks(down_dim, experts.down_proj.size(down_dim), ranks)
    if ranks > 1 and any(inner.local_length(r) * dtype.itemsize % _GROUPED_PRODUCT_ALIGNMENT for r in range(ranks)):
        raise NotUnderstoodError(f"a part of its {inner.length} inner features is not aligned for a grouped product")

    gate, projected = gate_of_experts(experts), torch.rand(1, getattr(experts, up_name).size(up_dim)) + 0.5
    activated = gate(projected.requires_grad_())
    parts = [replace(inner, dim=1).take(activated, rank) for rank in range(ranks)]
    needs = [torch.autograd.grad(part.sum(), projected, retain_graph=True)[0][0] != 0 for part in parts]
    up = Split.of_masks(1, torch.stack(needs))
    if up.has_copies or not all(
        torch.allclose(gate(up.take(projected, rank)), part) for rank, part in enumerate(parts)
    ):
        raise NotUnderstoodError("its activation mixes the experts' features")
    return Region("experts", splits={up_name: replace(up, dim=up_dim), "down_proj": inner})


def vocabulary_region(flow: Dataflow, layer: nn.Module, ranks: int) -> Region:
    """For the embedding or the head. If they are tied, both can be split or neither."""
    modules, stock = dict(flow.proxy.model.named_modules()), flow.proxy.stock
    embedding, head = stock.get_input_embeddings(), stock.get_output_embeddings()
    tables = {param for param in layer.parameters() if param.ndim > 1}
    holders = {name: module for name, module in modules.items() if tables & set(module.parameters(recurse=False))}
    lookups = [
        call.output.grad_fn for name, calls in flow.calls.items() if modules[name] is embedding for call in calls
    ]
    is_read_directly = tables & leaves_among(upstream([flow.output.logits.grad_fn], stop_at=lookups))
    is_plain = (
        len(flow.calls.get(name, ())) == 1 and module in (embedding, head) and _is_plain_table(module)
        for name, module in holders.items()
    )
    if is_read_directly or not all(is_plain):
        raise NotUnderstoodError("it, or a layer that it is tied to, is more than a plain table")
    if projection := as_projection(layer):
        return lone_projection(projection, "head", ranks)
    return Region("embedding", {"weight": _chunks(0, len(embedding.weight), ranks)})


def _is_plain_table(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding):
        return isinstance(module, nn.Linear) and as_projection(module) is not None
    at_most_scales = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return at_most_scales and module.max_norm is None and len(list(module.parameters())) == 1


def _chunks(dim: int, length: int, ranks: int) -> Split:
    split = Split.in_chunks(dim, length, ranks)
    if not split.local_length(ranks - 1):
        raise NotUnderstoodError(f"its {length} features are too few")
    return split
