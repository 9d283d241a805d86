"""The parts of a wrapped model that text does not pass through: its towers, and their projectors."""

from typing import Any

from torch import nn

from hyper_parallel.core.modules import joined
from hyper_parallel.models.analysis.dataflow import TRACED_TOKENS
from hyper_parallel.models.analysis.proxy import ProxyModel, isolated, keeping_no_tensors, recorded
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.structure import find_language_model, is_composite

_KNOWN = "_hyper_parallel_unused_parts"
_measured: dict[Any, tuple[str, ...]] = {}


def unused_parts(stock: Any) -> tuple[str, ...]:
    """By name. There are none if the model cannot be run without its weights."""
    if not is_composite(stock.config):
        return ()
    if _KNOWN in vars(stock):
        return vars(stock)[_KNOWN]
    key = type(stock), stock.config.to_json_string()
    if key not in _measured:
        _measured[key] = _not_called(stock, _beside_language_model(stock))
    return _measured[key]


def with_unused_parts_of(stock: Any, model: nn.Module) -> nn.Module:
    """For a `model` like `stock` that cannot be measured, since its forward needs the other ranks."""
    vars(model)[_KNOWN] = unused_parts(stock)
    return model


def _beside_language_model(stock: Any) -> list[str]:
    inner = find_language_model(stock)
    return [
        joined(prefix, name)
        for prefix, holder in stock.named_modules()
        if holder is not inner and inner in set(holder.modules())
        for name, child in holder.named_children()
        if inner not in set(child.modules()) and any(True for _ in child.parameters())
    ]


def _not_called(stock: nn.Module, names: list[str]) -> tuple[str, ...]:
    try:
        with isolated():
            proxy = ProxyModel(stock)
            inside = [(name, each) for name in names for each in proxy.model.get_submodule(name).modules()]
            with recorded(inside) as calls, keeping_no_tensors():
                run_model(proxy.model, input_ids=proxy.tokens(TRACED_TOKENS))
    except Exception:  # the model's own code, run in a way that it was not written for
        return ()
    return tuple(name for name in names if name not in calls)
