"""Which inputs a model reads. transformers' forwards take any keyword, and pass over those that they do not know."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from transformers.utils import TransformersKwargs

from hyper_parallel.errors import DataError
from hyper_parallel.models.structure import stock_model

_ATTRIBUTE = "_hyper_parallel_read_inputs"
# transformers' own decorators, attention kernels and loss function read these.
_OF_TRANSFORMERS = {*TransformersKwargs.__annotations__, "return_dict", "use_cache", "shift_labels"} - {"seq_idx"}


@dataclass(frozen=True)
class ReadInputs:
    names: frozenset[str]
    only_by_outer_forward: frozenset[str]
    """No layer gets these, so they may act on the logits or the loss."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        if _ATTRIBUTE not in vars(model):
            stock = stock_model(model)
            layers = set(stock.modules()) - {stock}
            others = _OF_TRANSFORMERS.union(*map(_named_by, layers))
            if any(isinstance(layer, nn.Conv1d) for layer in layers):  # its kernel gets all keywords
                others.add("seq_idx")
            outer = {name for each in set(model.modules()) - layers for name in _named_by(each, is_called=True)}
            vars(model)[_ATTRIBUTE] = cls(frozenset(others | outer), frozenset(outer - others))
        return vars(model)[_ATTRIBUTE]


def refuse_unread(model: nn.Module, inputs: Mapping[str, Any], positions: Tensor | None = None) -> None:
    """`positions` are the batch's `position_ids`, if those are not among `inputs`."""
    read, positions = ReadInputs.of(model).names, inputs.get("position_ids", positions)
    if unread := [name for name in inputs if name not in read and not _says_nothing(name, inputs[name], positions)]:
        raise DataError(
            f"A batch has {', '.join(unread)}, which {type(stock_model(model)).__name__} does not read, so it would "
            "have no effect. Leave it out, or name it in the token_fields or document_fields of an objective."
        )


def _says_nothing(name: str, value: Any, positions: Tensor | None) -> bool:
    """Whatever the model, many tokenizers add token types of zero, and a collator may mark its documents twice."""
    if name == "seq_idx" and isinstance(value, Tensor) and positions is not None and value.shape == positions.shape:
        return not (value.diff().bool().cpu() & (positions.diff() == 1).cpu()).any()
    return value is None or (name == "token_type_ids" and isinstance(value, Tensor) and not value.any())


def _named_by(module: nn.Module, is_called: bool = False) -> set[str]:
    """A keyword reaches a module through `**kwargs`, and is read as a parameter or as in `kwargs.get("name")`."""
    names: set[str] = set()
    for forward in (type(module).forward, module.forward):
        code = getattr(inspect.unwrap(forward), "__code__", None)
        if code is not None and (is_called or code.co_flags & inspect.CO_VARKEYWORDS):
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            names.update(constant for constant in code.co_consts if isinstance(constant, str))
    return names
