"""Every private or internal name of transformers that this package uses. A new release is checked against this file."""

import copy
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector


def block_class_names(model: Any) -> set[str]:
    return set(getattr(model, "_no_split_modules", None) or ())


def must_stay_fp32(model: Any, name: str) -> bool:
    """Whether `from_pretrained` keeps this tensor in fp32 in a bf16 model."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return _matches((pattern.replace("*", ".*") for pattern in patterns), name)


def keep_in_fp32(model: Any, names: Iterable[str]) -> None:
    """Add these tensors to those of `must_stay_fp32`, for this instance."""
    if patterns := {rf"^{re.escape(name)}$" for name in names if not must_stay_fp32(model, name)}:
        model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *patterns}


def is_never_quantised(model: Any, name: str) -> bool:
    """Whether transformers' quantisers leave this weight alone."""
    return must_stay_fp32(model, name) or _matches(getattr(model, "_keep_in_fp32_modules", None) or (), name)


def may_be_missing(model: Any, name: str) -> bool:
    return _matches(model._keys_to_ignore_on_load_missing or (), name)


def saves_only_adapters(model: Any) -> bool:
    """As after transformers' own `add_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def initialise_module(owner: Any, module: nn.Module) -> None:
    """Run the initialisation that `owner`, the nearest enclosing `PreTrainedModel`, has for `module`."""
    owner._init_weights(module)


def checkpoints_outside_forward() -> bool:
    """Whether a block's own gradient checkpointing wraps its whole call, as in older releases."""
    return "__call__" in vars(GradientCheckpointingLayer)


def collects_outputs() -> bool:
    """Whether the forward under way was asked for its layers' outputs, such as the routers' logits."""
    return bool(_active_collector.get())


@contextmanager
def collecting_no_outputs() -> Iterator[None]:
    """The hooks that collect them stay on a model for good. They read a `ContextVar`, which breaks a graph."""
    before = _active_collector.compiling, _active_collector.global_var
    _active_collector.compiling, _active_collector.global_var = True, None
    try:
        yield
    finally:
        _active_collector.compiling, _active_collector.global_var = before


def has_scan_kernels(decoder: nn.Module) -> bool:
    """For releases before 5.15, whose Mamba-2 mixers note that in their module."""
    return bool(getattr(sys.modules[type(decoder).__module__], "is_fast_path_available", False))


def forget_longest_row(table: Any) -> None:
    """Before 5.13, dynamic rope noted its longest row under a name that it never read, and so stayed scaled."""
    if vars(table).pop("None_max_seq_len_cached", None) is not None:
        table.inv_freq = table.original_inv_freq.to(table.inv_freq.device)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def supports_sdpa(stock: Any) -> bool:
    """Otherwise its attention is eager by default."""
    return bool(stock._supports_sdpa)


def set_attention_implementation(config: Any, name: str) -> None:
    """For this config alone, and without the checks and downloads of `set_attn_implementation`."""
    config._attn_implementation_internal = name


def gate_of_experts(experts: Any) -> Callable[[Tensor], Tensor]:
    """What fused experts do between their two products."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def norm_after_experts(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What fused experts do to their output, given each row's expert."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


def experts_implementation(experts: Any) -> str | None:
    return experts.config._experts_implementation


@dataclass
class Conversion:
    """How some tensors in a model's files become tensors of the model."""

    name: str
    """The first of the model's tensors that comes out."""
    converter: Any = None
    """`None` if the one key is only renamed."""
    patterns_by_key: dict[str, str | None] = field(default_factory=dict)

    @property
    def only_stacks(self) -> bool:
        """Whether stored matrices stay as they are, side by side, so that their blocks do too."""
        steps = self.converter.operations if self.converter else ()
        return all(isinstance(each, MergeModulelist | Concatenate) for each in steps)

    def apply(self, model: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
        if self.converter is None:
            return {self.name: stored[next(iter(self.patterns_by_key))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns_by_key.items():
            converter.add_tensor(self.name, key, pattern, stored[key])
        converted = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def find_conversions(model: Any, keys: Iterable[str]) -> Sequence[Conversion]:
    """Match `keys` to the model's tensors as `from_pretrained` does, and let `to_stored_form` undo just that."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    tensors = model.state_dict()
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors and key in tensors:
            name, pattern = key, None
        if name in tensors:
            conversions.setdefault(name, Conversion(name, converter_of.get(pattern))).patterns_by_key[key] = pattern
    model._weight_conversions = [each for each in transforms if each.was_used()]
    return list(conversions.values())


def to_stored_form(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The keys and tensors that `save_pretrained` would write for some of the model's tensors."""
    return revert_weight_conversion(model, dict(tensors))


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def processor_class(name: str) -> Any:
    """Also where torchvision is missing. None if transformers has no such class."""
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

    found = processor_class_from_name(name)
    if not getattr(found, "is_dummy", False):
        return found
    # Its module takes a helper from the torchvision back end, and the PIL back end has the same.
    for family in (model_type_to_module_name(key) for key, each in PROCESSOR_MAPPING_NAMES.items() if each == name):
        own, usual, pil = (
            f"transformers.models.{family}.{kind}_{family}"
            for kind in ("processing", "image_processing", "image_processing_pil")
        )
        if find_spec(own) and find_spec(pil):
            sys.modules[usual] = importlib.import_module(pil)
            try:
                return getattr(importlib.import_module(own), name)
            finally:
                del sys.modules[usual]
    return found
