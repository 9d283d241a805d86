"""Finding what a model gives its blocks besides the hidden states, that a later stage could not make itself."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.graph import upstream
from hyper_parallel.core.nested import Argument, arguments_of, tensors_in
from hyper_parallel.distributed.plan import SharedEntry, TokenInput
from hyper_parallel.models.analysis import Call, Dataflow, keeping_no_tensors, recorded
from hyper_parallel.models.forward import run_model

_Entries = dict[tuple[Argument, str | int], Any]


def has_rows(flow: Dataflow, tensor: Tensor) -> bool:
    return tensor.ndim > 2 and tensor.shape[:2] == flow.input_ids.shape


def trained_by_token(flow: Dataflow, call: Call) -> dict[Argument, Tensor]:
    """The arguments beside the hidden states that are `[rows, tokens, ...]` and have a gradient."""
    given = [(name, each) for name, each in arguments_of(call.args, call.kwargs).items() if isinstance(each, Tensor)]
    return {name: each for name, each in given[1:] if each.requires_grad and has_rows(flow, each)}


def find_token_inputs(flow: Dataflow) -> tuple[TokenInput, ...]:
    calls = [flow.calls[name][0] for name in flow.proxy.blocks]
    readers: defaultdict[tuple[Argument, Tensor], list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        for found in trained_by_token(flow, call).items():
            readers[found].append(index)
    results = {each.grad_fn for call in calls for each in tensors_in(call.output)[:1]}
    passed_on = {each for call in calls for each in tensors_in(call.output)}
    return tuple(
        TokenInput(argument, tuple(blocks), tensor.numel() / calls[0].hidden.numel())
        for (argument, tensor), blocks in readers.items()
        if tensor not in passed_on and not results & upstream([tensor.grad_fn], stop_at=results)
    )


def find_shared_entries(flow: Dataflow) -> tuple[SharedEntry, ...]:
    blocks = flow.proxy.blocks
    if not any(_entries_in(call.args, call.kwargs) for name in blocks for call in flow.calls[name]):
        return ()
    before: list[_Entries] = []

    def note(_block: nn.Module, args: Any, kwargs: Any) -> None:
        before.append(_entries_in(args, kwargs))

    with recorded(blocks.items()) as calls, keeping_no_tensors(), ExitStack() as hooks:
        for block in blocks.values():
            hooks.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        run_model(flow.proxy.model, input_ids=flow.input_ids)
    return tuple(_shared_entries([calls[name][0] for name in blocks], before))


def drops_tokens(flow: Dataflow) -> bool:
    """Whether some blocks get only the tokens whose logits are asked for."""
    if "logits_to_keep" not in inspect.signature(flow.proxy.stock.forward).parameters:
        return False
    with recorded(flow.proxy.blocks.items()) as calls, torch.no_grad():
        run_model(flow.proxy.model, input_ids=flow.input_ids, logits_to_keep=1)
    return any(own[0].hidden.shape != flow.calls[name][0].hidden.shape for name, own in calls.items())


def _shared_entries(calls: list[Call], before: list[_Entries]) -> Iterator[SharedEntry]:
    for writer, (earlier, later) in enumerate(pairwise(before)):
        for place, value in later.items():
            if earlier.get(place) is value or not _is_given_alike(place[0], calls[writer], calls[writer + 1]):
                continue
            tensors = tensors_in(value)
            holding = (index for index in range(writer + 1, len(calls)) if before[index].get(place) is value)
            if readers := tuple(index for index in holding if _may_read(calls[index], before[index], tensors)):
                size = sum(map(Tensor.numel, tensors)) / calls[0].hidden.numel()
                yield SharedEntry(*place, None if isinstance(value, Tensor) else len(value), writer, readers, size)


def _entries_in(args: Any, kwargs: Any) -> _Entries:
    return {
        (argument, key): value
        for argument, given in arguments_of(args, kwargs).items()
        if isinstance(given, MutableMapping)
        for key, value in given.items()
        if isinstance(key, str | int)
        if all(isinstance(each, Tensor) for each in (value if type(value) is tuple else [value]))
    }


def _is_given_alike(argument: Argument, *calls: Call) -> bool:
    return len({id(arguments_of(call.args, call.kwargs).get(argument)) for call in calls}) == 1


def _may_read(call: Call, held: _Entries, tensors: list[Tensor]) -> bool:
    """Only what has a gradient leaves a trace."""
    nodes, inputs = ({each.grad_fn for each in tensors_in(own)} for own in (tensors, (call.hidden, held)))
    reached = upstream([tensors_in(call.output)[0].grad_fn], stop_at=inputs)
    return None in nodes or bool(nodes & reached)
