"""Letting the stock model choose the experts that the parallel one chose.

In bf16, rounding tips a router's near ties. A few tokens then go to another expert, and the gradients differ by far
more than any fault that is worth finding. Each layout orders the tokens otherwise, so their scores identify them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyper_parallel.core.nested import tensors_in
from hyper_parallel.models.balance import Routers
from hyper_parallel.models.structure import find_blocks

Choices = dict[tuple[str, int, int], list[tuple[Tensor, Tensor]]]
"""For a block, a number of candidates and `k`: each call's scores and chosen indices, token by token."""

_BALANCE = "outside the blocks"
_TOKENS_AT_ONCE = 1024


@contextmanager
def recording(model: nn.Module, blocks: Iterable[str], routers: Routers | None) -> Iterator[Choices]:
    choices: Choices = defaultdict(list)
    logits: list[Tensor] = []

    def record(block: str, scores: Tensor, indices: Tensor) -> Tensor:
        choices[block, scores.size(1), indices.size(1)].append((scores.cpu(), indices.cpu()))
        return indices

    def keep_logits(place: int, _module: nn.Module, _args: Any, output: Any) -> None:
        logits.append(tensors_in(output)[place].detach())

    with _choosing({name: model.get_submodule(name) for name in blocks}, record), ExitStack() as hooks:
        for name, place in routers.outputs if routers else ():
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep_logits, place)))
        yield choices
    if routers:  # the balance loss chooses once more, from probabilities that are rounded
        for probabilities in (each.flatten(0, -2).softmax(-1) for each in logits):
            record(_BALANCE, probabilities.float(), probabilities.topk(routers.top_k).indices)


@contextmanager
def following(stock: nn.Module, of_ranks: Iterable[Choices]) -> Iterator[None]:
    choices: Choices = defaultdict(list)
    for key, calls in (item for of_rank in of_ranks for item in of_rank.items()):
        choices[key] += calls

    def follow(block: str, scores: Tensor, indices: Tensor) -> Tensor:
        if not (calls := choices.get((block, scores.size(1), indices.size(1)))):
            return indices
        known, chosen = (torch.cat(each).to(scores.device) for each in zip(*calls, strict=True))
        centre = known.mean(0)  # `cdist` would lose small differences between large values
        nearest = [torch.cdist(part - centre, known - centre).argmin(1) for part in scores.split(_TOKENS_AT_ONCE)]
        return chosen[torch.cat(nearest)]

    with _choosing({_BALANCE: stock, **find_blocks(stock)} if choices else {}, follow):
        yield


@contextmanager
def _choosing(blocks: Mapping[str, nn.Module], choose: Callable[[str, Tensor, Tensor], Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, block in blocks.items():
            mode = _TopK(partial(choose, name))
            hooks.enter_context(block.register_forward_pre_hook(mode.start))
            hooks.enter_context(block.register_forward_hook(mode.stop, prepend=True, always_call=True))
        yield


class _TopK(TorchFunctionMode):
    """Has `choose` see, and perhaps replace, the indices of each `topk` along the last dimension."""

    def __init__(self, choose: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._choose, self._entered = choose, ExitStack()

    def start(self, *_: Any) -> None:
        self._entered.enter_context(self)

    def stop(self, *_: Any) -> None:
        self._entered.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or not args or result.indices.shape[:-1] != args[0].shape[:-1]:
            return result
        if args[0].ndim > 3:  # keys for each head and query, whose scores are too alike to tell them apart
            return result
        scores, own = args[0], result.indices.reshape(-1, result.indices.size(-1))
        chosen = self._choose(scores.detach().float().nan_to_num(0, 0, 0).reshape(len(own), -1), own)
        if chosen is own:
            return result
        indices = chosen.view_as(result.indices)
        return type(result)((scores.gather(-1, indices), indices))
