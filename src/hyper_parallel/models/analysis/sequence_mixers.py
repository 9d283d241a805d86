"""Finding the modules in which tokens meet: with NaN for the first token, they give NaN for others."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hyper_parallel.core.modules import callable_children
from hyper_parallel.core.nested import map_tensors, tensors_in, with_first_tensor
from hyper_parallel.models.analysis.dataflow import TRACED_TOKENS, Dataflow
from hyper_parallel.models.analysis.proxy import Call

MixerKind = Literal["attention", "recurrence", "convolution"]


@dataclass(frozen=True)
class SequenceMixer:
    name: str
    """Within its block. It is empty where tokens meet in the block's own forward."""
    kind: MixerKind
    """`attention` takes a softmax over tokens. Of the others, a `convolution` reaches at most four tokens back, and a
    `recurrence`, such as a state space or a gated delta rule, further."""


def find_mixers(flow: Dataflow) -> dict[str, tuple[SequenceMixer, ...]]:
    """By block, leaving out those that cannot be tried. Of modules that are built alike, only the first is run."""
    kinds: dict[tuple[type, ...], MixerKind | None] = {}

    def mixers_among(block_name: str, modules: list[tuple[str, nn.Module]]) -> tuple[SequenceMixer, ...]:
        found = []
        for name, module in modules:
            for call in flow.calls.get(f"{block_name}.{name}".rstrip("."), [])[:1]:
                if (key := tuple(map(type, module.modules()))) not in kinds:
                    kinds[key] = _kind_of(module, call)
                if kind := kinds[key]:
                    found.append(SequenceMixer(name, kind))
        return tuple(found)

    mixers = {}
    for name, block in flow.proxy.blocks.items():
        try:
            mixers[name] = mixers_among(name, callable_children(block)) or mixers_among(name, [("", block)])
        except Exception:  # the model's own code, run in a way that it was not written for
            continue
    return mixers


@torch.no_grad()
def _kind_of(module: nn.Module, call: Call) -> MixerKind | None:
    if not call.hidden.is_floating_point():  # such as a table of positions
        return None
    # Copies, since a layer may write to its input, or leave its keys in a dict for later layers.
    args, kwargs = with_first_tensor(_with_nan_first, map_tensors(Tensor.clone, (call.args, call.kwargs)))
    with _SoftmaxWatch() as watch:
        output = tensors_in(module(*args, **kwargs))[0]
    is_nan = _tokens_first(output).isnan().reshape(TRACED_TOKENS, -1).any(1)
    # Attention to another layer's keys and values gets no NaN through them.
    if watch.has_scores or (watch.has_softmax and is_nan[1:].any()):
        return "attention"
    return "recurrence" if is_nan[-1] else "convolution" if is_nan[1:].any() else None


def _with_nan_first(hidden: Tensor) -> Tensor:
    _tokens_first(hidden)[0] = torch.nan
    return hidden


def _tokens_first(hidden: Tensor) -> Tensor:
    """Some models put rows, or several residual streams, before the tokens, and some put streams after them."""
    return hidden.movedim(hidden.shape.index(TRACED_TOKENS), 0)


class _SoftmaxWatch(TorchFunctionMode):
    has_softmax = False
    has_scores = False
    """Whether one was over `[rows, heads, tokens, keys]`, which no router's is."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (functional.scaled_dot_product_attention, functional.softmax, torch.softmax, Tensor.softmax):
            self.has_softmax = True
            self.has_scores |= result.ndim == 4 and result.size(2) == TRACED_TOKENS
        return result
