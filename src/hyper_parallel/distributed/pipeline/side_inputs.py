"""What blocks need from earlier stages besides the hidden states."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.core.nested import arguments_of, tensors_in, with_arguments
from hyper_parallel.distributed.plan import Cuts, TokenInput


class SideInputs:
    """For one forward. A `cut` is the number of the first block after it."""

    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts
        self._held: dict[TokenInput, Tensor] = {}

    def awaits(self, cut: int) -> bool:
        """Whether the model has yet to make something that crosses `cut`."""
        return any(each not in self._held for each in self._cuts.token_inputs if each.crosses(cut))

    def note(self, block: int, args: Any, kwargs: Any) -> None:
        """On the first stage, which alone has the embeddings."""
        for each in (each for each in self._cuts.token_inputs if block in each.readers):
            self._held.setdefault(each, arguments_of(args, kwargs)[each.argument])

    def call(self, block: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """With the first stage's inputs, in place of those that the model has made of blanks."""
        held = {each.argument: tensor for each, tensor in self._held.items() if block in each.readers}
        args, kwargs = with_arguments(held, args, kwargs)
        return forward(*args, **kwargs)

    def leaving(self, cut: int, args: Any, kwargs: Any) -> list[Tensor]:
        """The arguments are those of a block beside the cut."""
        given = arguments_of(args, kwargs)
        entries = [given[each.argument][each.key] for each in self._cuts.shared_entries if each.crosses(cut)]
        return [*(self._held[each] for each in self._cuts.token_inputs if each.crosses(cut)), *tensors_in(entries)]

    def arrive(self, cut: int, carried: Sequence[Any], args: Any, kwargs: Any) -> Sequence[Any]:
        """Takes what was `leaving` from the end of `carried`, and returns the rest."""
        given, left = arguments_of(args, kwargs), list(carried)
        for entry in (each for each in reversed(self._cuts.shared_entries) if each.crosses(cut)):
            value = left.pop() if entry.length is None else tuple([left.pop() for _ in range(entry.length)][::-1])
            given[entry.argument][entry.key] = value
        self._held |= {each: left.pop() for each in reversed(self._cuts.token_inputs) if each.crosses(cut)}
        return left
