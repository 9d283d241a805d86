"""Which line of source calls each module, and with what, from one run of the proxy model."""

import inspect
import linecache
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.models.analysis.dataflow import TRACED_TOKENS
from hyper_parallel.models.analysis.proxy import Call, ProxyModel, isolated, keeping_no_tensors, recorded
from hyper_parallel.models.context import ForwardContext
from hyper_parallel.models.forward import run_model
from hyper_parallel.models.mixers.split_rows import Attention


@dataclass(frozen=True)
class Caller:
    module: nn.Module
    method: str
    """With its class, as in `LlamaMLP.forward`."""
    python_module: str
    text: str
    """The call's source."""

    @property
    def callee(self) -> str:
        return self.text.partition("(")[0]


class Trace:
    def __init__(self, proxy: ProxyModel, names: Iterable[str], splits_context: bool) -> None:
        self.callers: dict[str, list[Caller]] = {}
        self.attention_callers: list[Caller] = []
        watched = {name: proxy.model.get_submodule(name) for name in names}
        with isolated(), keeping_no_tensors(), ExitStack() as hooks:
            for projection in proxy.projections.values():
                hooks.enter_context(projection.module.register_forward_hook(_as_if_trained))
            for name, module in watched.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._note_caller, name)))
            self.calls: dict[str, list[Call]] = hooks.enter_context(recorded(watched.items()))
            inputs = {"input_ids": (ids := proxy.tokens(TRACED_TOKENS))}
            if splits_context:
                hooks.enter_context(ForwardContext(split=self._attend).entered(proxy.model))
                inputs |= {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(TRACED_TOKENS)[None]}
            run_model(proxy.model, **inputs)

    def _note_caller(self, name: str, module: nn.Module, _args: Any) -> None:
        self.callers.setdefault(name, []).append(_nearest_caller(lambda caller: caller is not module))

    def _attend(self, call: Attention) -> Tensor:
        self.attention_callers.append(_nearest_caller(lambda _: True))
        return call.query[..., :1].repeat(1, 1, 1, call.value.size(-1))


def _as_if_trained(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    """The proxy model's linear layers do not read their weights."""
    return output if output.requires_grad else output.detach().requires_grad_() * 1


def _nearest_caller(is_wanted: Callable[[nn.Module], bool]) -> Caller:
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(module := frame.f_locals.get("self"), nn.Module) and is_wanted(module):
            return Caller(module, frame.f_code.co_qualname, frame.f_globals["__name__"], _running_call(frame))
        frame = frame.f_back
    raise AssertionError("The model's own forward is always among the callers.")


def _running_call(frame: FrameType) -> str:
    first, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    lines = [line.encode() for line in linecache.getlines(frame.f_code.co_filename)[(first or 1) - 1 : last]]
    if not lines:
        return "code without a source file"
    lines[-1] = lines[-1][:end]
    return " ".join(b"".join(lines)[start:].decode().split())
