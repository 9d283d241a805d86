"""Finding the routers' correction biases: vectors that decide which experts are chosen, and get no gradient."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hyper_parallel.core.graph import leaves_among, upstream
from hyper_parallel.core.modules import enclosing
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.models.analysis.proxy import Call, ProxyModel, isolated, recorded
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.loads import RouterBias
from hyper_parallel.models.projections import is_fused_experts
from hyper_parallel.models.structure import find_blocks, is_norm

_TOKENS = 7
_DECISIVE = 1e6


def find_router_biases(model: nn.Module) -> list[RouterBias]:
    """`model` may be on the meta device, and is not changed. Only one with experts and a vector near them is run."""
    if not any(_may_have_one(block) for block in find_blocks(model).values()):
        return []
    found: dict[str, RouterBias] = {}
    with isolated():
        proxy = ProxyModel(model)
        with recorded(proxy.model.named_modules()) as calls, torch.no_grad():
            run_model(proxy.model, input_ids=proxy.tokens(_TOKENS))
        for name in (name for name in calls if enclosing(name, proxy.blocks)):  # a router comes before its experts
            layer, module = name.rpartition(".")[0], proxy.model.get_submodule(name)
            is_input = is_fused_experts(module)
            for place, tensor in enumerate(_tensors_of(calls[name][0], is_input) if layer in calls else ()):
                if tensor.is_floating_point() or tensor.shape[:-1].numel() != _TOKENS:
                    continue
                for own, vector in _vectors_in(proxy.model.get_submodule(layer), layer):
                    candidate = RouterBias(own, vector.numel(), name, is_input, place)
                    if own not in found and (bias := _tried(candidate, vector, proxy.model, calls[layer][0])):
                        found[own] = bias
    return list(found.values())


def _tried(bias: RouterBias, vector: Tensor, model: nn.Module, call: Call) -> RouterBias | None:
    """`call` is of the layer around the module that has the choices."""
    layer, before = model.get_submodule(bias.module.rpartition(".")[0]), vector.data

    def routing(expert: int, value: float) -> list[Tensor]:
        vector.data = torch.zeros_like(before).flatten().index_fill(0, torch.tensor(expert), value).view_as(before)
        with recorded([("", model.get_submodule(bias.module))]) as calls:
            layer(*call.args, **call.kwargs)
        vector.data = before
        return _tensors_of(calls[""][0], bias.is_input)

    def is_chosen(expert: int, value: float) -> Tensor:
        return (routing(expert, value)[bias.place] == expert).any(-1)

    vector.requires_grad_()
    if vector in leaves_among(upstream(each.grad_fn for each in routing(0, 0.0))):
        return None
    if not is_chosen(1, _DECISIVE).all() or is_chosen(1, -_DECISIVE).any():
        return None
    last = bias.experts - 1  # beyond the real experts, a model may have one that skips, or shared ones
    return bias._replace(is_countable=bool((routing(last, _DECISIVE)[bias.place].amax(-1) == last).all()))


def _tensors_of(call: Call, is_input: bool) -> list[Tensor]:
    return tensors_in((call.args, call.kwargs) if is_input else call.output)


def _may_have_one(block: nn.Module) -> bool:
    has_experts = any(is_fused_experts(each) or isinstance(each, nn.ModuleList) for each in block.modules())
    has_experts |= any(param.ndim == 3 and min(param.shape) > 1 for param in block.parameters())
    return has_experts and any(_vectors_in(block, ""))


def _vectors_in(layer: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Those that are saved, and belong to no norm or linear layer."""
    saved = set(layer.state_dict(keep_vars=True).values())
    for owner, module in layer.named_modules(prefix=prefix):
        if is_norm(module) or type(module) is nn.Linear:
            continue
        for name, tensor in (*module.named_parameters(owner, False), *module.named_buffers(owner, False)):
            if tensor in saved and tensor.is_floating_point() and 1 < tensor.numel() == max(tensor.shape):
                yield name, tensor
