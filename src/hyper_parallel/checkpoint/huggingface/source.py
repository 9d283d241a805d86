"""A model's files, seen under the names and in the shapes that the model has in memory."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.new_rows import with_new_rows
from hyper_parallel.checkpoint.huggingface.quantised import QuantisedTensor, stored_weights
from hyper_parallel.checkpoint.huggingface.safetensors_files import open_stored_tensors, weight_files
from hyper_parallel.core.dtensor.layout import Region
from hyper_parallel.core.modules import enclosing
from hyper_parallel.errors import ModelError
from hyper_parallel.models.analysis.unused_parts import unused_parts
from hyper_parallel.models.building.build import is_classifier
from hyper_parallel.models.building.hub import model_files, model_folder, read_json_object
from hyper_parallel.models.building.quantisation import quantisable_weights
from hyper_parallel.models.quant.formats import PARTS, WeightFormat
from hyper_parallel.models.structure import value_head, vocabulary_tables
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
_VOCABULARY_TABLE = re.compile(r"(embed_tokens|embeddings|head)\.weight$")
_ONCE_SAVED_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|position_ids|\.masked_bias|\.(attn|attention)\.bias)$")


@dataclass(frozen=True)
class KeyGroup:
    """Tensors of the model that are stored together: usually one under one key, or all experts under many."""

    names: tuple[str, ...]
    dtype: torch.dtype
    key: str | None
    """The one key, unless the tensors are converted."""
    keys: tuple[str, ...] = ()
    """All that they are read from."""


class WeightSource:
    """Where the weights of `stock`, a model on the meta device, come from, and so the form to export them in."""

    def __init__(self, stock: Any, stored: Mapping[str, LazyTensor]) -> None:
        self.stock = stock
        self.stored_config: Any = None
        """The config as the files have it, if there are any."""
        self.tensors: dict[str, LazyTensor] = {}
        """With the values that training starts from. A weight that is held quantised has its codes and scales too."""
        self.groups: list[KeyGroup] = []
        self.unused = {key: each for key, each in stored.items() if not _ONCE_SAVED_BUFFERS.search(key)}
        """What the model is built without, such as multi-token prediction. An export copies it."""
        self.frozen: set[str] = set()
        """The `tensors` that a run without adapters leaves as they are."""
        self.encoded: dict[str, dict[str, LazyTensor]] = {}
        """If the files are quantised: by each key that they would otherwise have, the tensors that hold it."""
        self.stored_as_codes: set[str] = set()
        """The `tensors` that are quantised in the files."""
        self.rounded: dict[str, torch.dtype] = {}
        """The `tensors` that are quantised as they load, and the type that they are cast to first."""
        self.untied: list[str] = []
        self._shapes = {key: each.shape for key, each in stored.items()}
        self._quantised: dict[str, QuantisedTensor] = {}
        self._conversions = find_conversions(stock, stored)
        for conversion in self._conversions:
            converted, keys = _convert(conversion, stock, stored), tuple(conversion.patterns_by_key)
            only_key = None if conversion.converter else keys[0]
            self.groups.append(KeyGroup(tuple(converted), stored[keys[0]].dtype, only_key, keys))
            self.tensors |= converted
            for key in keys:
                self.unused.pop(key, None)
        head = set(own.parameters()) if stored and (own := value_head(stock)) is not None else set()
        self._new = [name for name, param in stock.named_parameters() if param in head and name not in self.tensors]
        """A reward model's head, where the files are of a causal model. It is drawn from the seed."""
        if self._new:
            self.groups += [KeyGroup((name,), self.dtype if self.groups else torch.float32, name) for name in self._new]
            self.unused = {key: each for key, each in self.unused.items() if not _CAUSAL_HEAD.search(key)}

    @classmethod
    def pretrained(
        cls, stock: Any, model_path: str, new_tokens: range | None = None, stored_config: Any = None
    ) -> Self:
        """`stored_config` is the one that the files have, if `stock` is built from that or from an override of it."""
        source = cls.of_files(stock, model_path, new_tokens)
        source.stored_config = stored_config
        source._follow_ties()
        source._check_complete(model_path)
        source._say_what_is_left_out(model_path)
        for name, param in stock.named_parameters():  # `from_pretrained` thaws even the tables that a class froze
            param.requires_grad_(param.is_floating_point() if name in source.tensors else param.requires_grad)
        return source

    @classmethod
    def of_files(cls, stock: Any, model_path: str, new_tokens: range | None = None) -> Self:
        """Unchecked."""
        files = open_stored_tensors(model_path)
        fields = read_json_object(model_folder(model_path) / CONFIG_NAME).get("quantization_config") or {}
        are_transposed = any(isinstance(module, Conv1D) for module in stock.modules())
        weights = {each.key: each for each in stored_weights(files, fields.get("weight_block_size"), are_transposed)}
        encoded = {key: {own: files.pop(own) for own in each.keys} for key, each in weights.items()}
        dtype = _most_common(each.dtype for each in files.values() if each.ndim > 1 and each.dtype.itemsize > 1)
        source = cls(stock, files | {key: each.tensor.decoded(dtype) for key, each in weights.items()})
        source.encoded = {key: {key: each} for key, each in files.items()} | encoded if weights else {}
        if weights:
            source._find_codes({key: each.tensor for key, each in weights.items()})
        if new_tokens is not None:
            source._add_rows(new_tokens)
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
        source.unused.clear()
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
        return _most_common(group.dtype for group in self.groups)

    @property
    def formats(self) -> dict[str, WeightFormat]:
        """Of the stored weights that a model can hold as they are."""
        return {name: each.format for name, each in self._quantised.items()}

    def quantise(self, formats: Mapping[str, WeightFormat], dtype: torch.dtype) -> None:
        """For a model in `dtype` that holds these weights as codes."""
        for name, format in formats.items():
            if (tensor := self._quantised.get(name)) is None or tensor.format != format:
                tensor = QuantisedTensor.of(self.tensors[name], format, dtype)
                self.tensors[name] = tensor.decoded(self.tensors[name].dtype)
                self.rounded[name] = dtype
            self.tensors |= {f"{name}_codes": tensor.codes, f"{name}_scales": tensor.scales}

    def to_stored(self, group: KeyGroup, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if group.key:
            return {group.key: tensors[group.names[0]]}
        # transformers reads some experts either way round, and writes them only in its own.
        found = to_stored_form(self.stock, tensors).items()
        return {key: each.mT if each.ndim > 1 and self._is_turned(key, each) else each for key, each in found}

    def untie(self, name: str) -> None:
        """From the weight that the config ties it to. The config stays, as it does in transformers."""
        owner, _, attribute = name.rpartition(".")
        param = self.stock.get_parameter(name)
        setattr(self.stock.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(param)))
        self.untied.append(name)

    def _is_turned(self, key: str, tensor: Tensor) -> bool:
        return tensor.shape != self._shapes.get(key) == tensor.mT.shape

    def keep_frozen(self, model: nn.Module) -> None:
        """What `model`, which is `stock` as a run without adapters has it, does not train, or does not even hold."""
        trained = {name for name, param in model.named_parameters(remove_duplicate=False) if param.requires_grad}
        thawed = (name for name, param in self.stock.named_parameters(remove_duplicate=False) if param.requires_grad)
        names = set(thawed) - trained
        self.frozen = self.tensors.keys() & {*names, *(f"{name}_{part}" for name in names for part in PARTS)}

    def _find_codes(self, by_key: Mapping[str, QuantisedTensor]) -> None:
        """Experts are stacked as their codes and scales are."""
        can_hold = quantisable_weights(self.stock)
        for conversion, group in zip(self._conversions, self.groups, strict=False):
            formats = {by_key[key].format if key in by_key else None for key in group.keys}
            self.stored_as_codes.update(group.names if formats != {None} else ())
            format, name = formats.pop(), conversion.name
            if format and not formats and conversion.only_stacks and can_hold.get(name) == format.is_transposed:
                parts = ({key: getattr(by_key[key], part) for key in group.keys} for part in PARTS)
                self._quantised[name] = QuantisedTensor(
                    format, *(conversion.apply(self.stock, each)[name] for each in parts)
                )

    def _add_rows(self, new: range) -> None:
        tables = vocabulary_tables(self.stock).items()
        params = {name: each for prefix, table in tables for name, each in table.named_parameters(prefix)}
        sizes = {self.tensors[name].shape[0]: len(params[name]) for name in params.keys() & self.tensors.keys()}
        for name in params.keys() & self.tensors.keys():
            self.tensors[name] = with_new_rows(self.tensors[name], new, len(params[name]))
        for key, each in self.unused.items():  # multi-token prediction may have tables of its own
            if _VOCABULARY_TABLE.search(key) and each.shape[0] in sizes:
                self.unused[key] = with_new_rows(each, new, sizes[each.shape[0]])
                self.encoded.pop(key, None)

    def _follow_ties(self) -> None:
        """Let a tied parameter be found under any of its names. Files that hold two values untie it, as stock."""
        first_name: dict[Tensor, str] = {}
        named = list(self.stock.named_parameters(remove_duplicate=False))
        for name, param in named:
            if name not in self.tensors:
                continue
            first = first_name.setdefault(param, name)
            if first != name and not _are_equal(self.tensors[first], self.tensors[name]):
                self.untie(name)
                logger.warning("The config ties %s to %s, but the files differ, so they stay apart.", name, first)
        for name, param in named:
            if name not in self.tensors and param in first_name:
                self.tensors[name] = self.tensors[first_name[param]]

    def _check_complete(self, model_path: str) -> None:
        way_out = "Check model.overrides, or set model.init=random to train from scratch."
        if is_classifier(self.stock.config) and value_head(self.stock) is None:
            way_out = "It is a reward model, without a head over the vocabulary. Set objective.name=reward."
        names = [name for name, _ in self.stock.named_parameters() if name not in self._new]
        if any(name not in self.tensors for name in names):  # a wrapper may have been saved without its towers
            names = [name for name in names if not enclosing(name, unused_parts(self.stock))]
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
                scales = (key for key in self.unused if "scale" in key)
                if scale := min(scales, default=None):  # some quantisers say so only in a file of their own
                    raise ModelError(
                        f"model.path={model_path} is quantised in an unknown way, with scales such as {scale}. "
                        "Use its bf16 release."
                    )

    def _is_whole(self, model_path: str) -> bool:
        """Whether it is the model that the files are of, so that what it does not use still belongs with it."""
        stock, stored = self.stock, self.stored_config
        fields = read_json_object(model_folder(model_path) / CONFIG_NAME)
        if self._new or ("text_config" in fields and not hasattr(stock.config, "text_config")):
            return False
        texts = [each.get_text_config(decoder=True) for each in (stock.config, stored or stock.config)]
        return len({getattr(each, "num_hidden_layers", None) for each in texts}) == 1

    def _say_what_is_left_out(self, model_path: str) -> None:
        if self.unused and not self._is_whole(model_path):
            logger.warning(
                "%s has no use for %d stored tensors, such as %s. They are neither trained nor exported.",
                type(self.stock).__name__,
                len(self.unused),
                min(self.unused),
            )
            self.unused = {}
        read = {Path(path).name for path in weight_files(model_path)}
        if others := [name for name in model_files(model_path) if _WEIGHT_FILE.fullmatch(name) and name not in read]:
            logger.warning(
                "model.path=%s also holds %s. As from_pretrained does, the run reads only %s.",
                model_path,
                ", ".join(others[:3]) + f" and {len(others) - 3} more" * (len(others) > 3),
                read.pop() if len(read) == 1 else "the files that its index names",
            )


def _most_common(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    types = Counter(dtype for dtype in dtypes if dtype.is_floating_point)
    return types.most_common(1)[0][0] if types else torch.bfloat16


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
