"""A model's files, seen under the names and in the shapes that the model has in memory."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.safetensors_files import open_stored_tensors, weight_files
from hyper_parallel.core.dtensor.layout import Region
from hyper_parallel.errors import ModelError
from hyper_parallel.models.building.build import is_classifier
from hyper_parallel.models.building.hub import model_files
from hyper_parallel.models.structure import value_head
from hyper_parallel.models.transformers_private import (
    Conversion,
    find_conversions,
    may_be_missing,
    must_stay_fp32,
    to_stored_form,
)

logger = logging.getLogger(__name__)

_COMPARED_ROWS = 4096
_WEIGHT_FILE = re.compile(r".*\.safetensors|(adapter_model|value_head)\.bin")
_CAUSAL_HEAD = re.compile(r"(lm_head|embed_out)\.(weight|bias)$")  # it goes without saying that this is left out
_ONCE_SAVED_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|position_ids|\.masked_bias|\.(attn|attention)\.bias)$")


@dataclass(frozen=True)
class KeyGroup:
    """Tensors of the model that are stored together: usually one under one key, or all experts under many."""

    names: tuple[str, ...]
    dtype: torch.dtype
    key: str | None
    """The one key, unless the tensors are converted."""


class WeightSource:
    """Where the weights of `stock`, a model on the meta device, come from, and so the form to export them in."""

    def __init__(self, stock: Any, stored: Mapping[str, LazyTensor]) -> None:
        self.stock = stock
        self.stored_config: Any = None
        """The config before `model.overrides`, if there are any."""
        self.tensors: dict[str, LazyTensor] = {}
        self.groups: list[KeyGroup] = []
        self.unused_keys = {key for key in stored if not _ONCE_SAVED_BUFFERS.search(key)}
        for conversion in find_conversions(stock, stored):
            converted = _convert(conversion, stock, stored)
            first_key = next(iter(conversion.patterns_by_key))
            only_key = None if conversion.converter else first_key
            self.groups.append(KeyGroup(tuple(converted), stored[first_key].dtype, only_key))
            self.tensors |= converted
            self.unused_keys -= conversion.patterns_by_key.keys()
        head = set(own.parameters()) if stored and (own := value_head(stock)) is not None else set()
        self._new = [name for name, param in stock.named_parameters() if param in head and name not in self.tensors]
        """A reward model's head, where the files are of a causal model. It is drawn from the seed."""
        if self._new:
            self.groups += [KeyGroup((name,), self.dtype if self.groups else torch.float32, name) for name in self._new]
            self.unused_keys = {key for key in self.unused_keys if not _CAUSAL_HEAD.search(key)}

    @classmethod
    def pretrained(cls, stock: Any, model_path: str) -> Self:
        source = cls(stock, open_stored_tensors(model_path))
        source._follow_ties()
        source._check_complete(model_path)
        source._say_what_is_left_out(model_path)
        for name, param in stock.named_parameters():  # `from_pretrained` thaws even the tables that a class froze
            param.requires_grad_(param.is_floating_point() if name in source.tensors else param.requires_grad)
        return source

    @classmethod
    def without_files(cls, stock: Any, dtype: torch.dtype | None) -> Self:
        """For a model that starts from random weights: nothing to read, and the keys of `save_pretrained`."""
        tensors = {
            name: like.to(dtype) if dtype and like.is_floating_point() and not must_stay_fp32(stock, name) else like
            for name, like in _saved_tensors(stock).items()
        }
        stored = to_stored_form(stock, tensors)
        shapes = {key: LazyTensor(like.shape, like.dtype, _unreadable) for key, like in stored.items()}
        source = cls(stock, shapes)
        source.tensors.clear()
        return source

    @classmethod
    def as_it_is(cls, stock: Any, in_stored_form: bool) -> Self:
        """For a script's model: each tensor in its own type, and under its own name unless its stored form is known."""
        source = cls.without_files(stock, None) if in_stored_form else cls(stock, {})
        known = {name for group in source.groups for name in group.names}
        others = ((name, like) for name, like in _saved_tensors(stock).items() if name not in known)
        source.groups += [KeyGroup((name,), like.dtype, name) for name, like in others]
        return source

    @property
    def dtype(self) -> torch.dtype:
        """The type that most weights are stored in."""
        types = Counter(group.dtype for group in self.groups if group.dtype.is_floating_point)
        return types.most_common(1)[0][0]

    def to_stored(self, group: KeyGroup, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {group.key: tensors[group.names[0]]} if group.key else to_stored_form(self.stock, tensors)

    def _follow_ties(self) -> None:
        """Let a tied parameter be found under any of its names. Files that hold two values untie it, as stock."""
        first_name: dict[Tensor, str] = {}
        named = list(self.stock.named_parameters(remove_duplicate=False))
        for name, param in named:
            if name not in self.tensors:
                continue
            first = first_name.setdefault(param, name)
            if first != name and not _are_equal(self.tensors[first], self.tensors[name]):
                owner, _, attribute = name.rpartition(".")
                setattr(self.stock.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(param)))
                self.stock.config.tie_word_embeddings = False
                logger.warning("The config ties %s to %s, but the files differ, so they stay apart.", name, first)
        for name, param in named:
            if name not in self.tensors and param in first_name:
                self.tensors[name] = self.tensors[first_name[param]]

    def _check_complete(self, model_path: str) -> None:
        way_out = "Check model.overrides, or set model.init=random to train from scratch."
        if is_classifier(self.stock.config) and value_head(self.stock) is None:
            way_out = "It is a reward model, without a head over the vocabulary. Set objective.name=reward."
        names = [name for name, _ in self.stock.named_parameters() if name not in self._new]
        if missing := [name for name in names if name not in self.tensors and not may_be_missing(self.stock, name)]:
            raise ModelError(f"model.path={model_path} lacks {len(missing)} weights, such as {missing[0]}. {way_out}")
        for name, tensor in self.stock.state_dict().items():
            if name in self.tensors and self.tensors[name].shape != tensor.shape:
                raise ModelError(
                    f"{name} has shape {list(self.tensors[name].shape)} in model.path={model_path}, "
                    f"but the config gives it {list(tensor.shape)}. {way_out}"
                )
        for name, param in self.stock.named_parameters():
            if name in self.tensors and param.is_floating_point() and self.tensors[name].dtype.itemsize == 1:
                scales = (key for key in self.unused_keys if "scale" in key)
                if scale := min(scales, default=None):  # some quantisers say so only in a file of their own
                    raise ModelError(
                        f"model.path={model_path} is quantised, with scales such as {scale}, which cannot be trained. "
                        "Use its bf16 release."
                    )

    def _say_what_is_left_out(self, model_path: str) -> None:
        if self.unused_keys:
            logger.warning(
                "%s has no use for %d stored tensors, such as %s. They are neither trained nor exported.",
                type(self.stock).__name__,
                len(self.unused_keys),
                min(self.unused_keys),
            )
        read = {Path(path).name for path in weight_files(model_path)}
        if others := [name for name in model_files(model_path) if _WEIGHT_FILE.fullmatch(name) and name not in read]:
            logger.warning(
                "model.path=%s also holds %s. As from_pretrained does, the run reads only %s.",
                model_path,
                ", ".join(others[:3]) + f" and {len(others) - 3} more" * (len(others) > 3),
                read.pop() if len(read) == 1 else "the files that its index names",
            )


def _saved_tensors(stock: Any) -> dict[str, Tensor]:
    """On the meta device. Of tied ones only that from which `from_pretrained` restores the others."""
    tensors, tied_to = stock.state_dict(keep_vars=True), stock.all_tied_weights_keys
    return {
        name: each.detach().to("meta") for name, each in tensors.items() if tensors.get(tied_to.get(name)) is not each
    }


def _convert(conversion: Conversion, stock: Any, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    try:
        return conversion.apply(stock, stored)
    except (TypeError, AttributeError):  # it does more than rearrange, so it needs these few tensors whole
        pass

    def read(name: str, region: Region) -> Tensor:
        return conversion.apply(stock, {key: stored[key].whole() for key in conversion.patterns_by_key})[name][region]

    shapes = conversion.apply(stock, {key: stored[key].on_meta() for key in conversion.patterns_by_key})
    return {name: LazyTensor(like.shape, like.dtype, partial(read, name)) for name, like in shapes.items()}


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    if first.shape != second.shape:
        return False
    pieces = zip(first.split(_COMPARED_ROWS), second.split(_COMPARED_ROWS), strict=True)
    return all(ours.whole().float().equal(theirs.whole().float()) for ours, theirs in pieces)


def _unreadable(_region: Region) -> NoReturn:
    raise ModelError("This model has no stored weights.")
