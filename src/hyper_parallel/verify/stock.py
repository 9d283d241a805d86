"""Loading the stock model of a comparison. Its tensors are made whole, and never from the slices that ranks read."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from torch import Tensor, nn
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.utils import logging as transformers_logging

from hyper_parallel.checkpoint.huggingface.safetensors_files import open_stored_tensors
from hyper_parallel.config import ModelConfig
from hyper_parallel.models.building.build import (
    build_on_meta,
    class_and_config,
    is_classifier,
    kernel_choices,
    load_model_config,
)
from hyper_parallel.models.building.dropout import disable_dropout
from hyper_parallel.models.building.hub import pinned
from hyper_parallel.models.building.lora import stock_name
from hyper_parallel.models.building.quantisation import formats_in_config
from hyper_parallel.models.building.stored_adapter import stored_tensors
from hyper_parallel.models.building.tokenizer import new_token_ids
from hyper_parallel.models.preparation import prepared
from hyper_parallel.models.quant.formats import powers_of_two
from hyper_parallel.models.quant.four_bits import stored_values
from hyper_parallel.models.quant.held import formats_of
from hyper_parallel.models.structure import stock_model, vocabulary_tables
from hyper_parallel.platform import get_platform
from hyper_parallel.verify.weights import NOISE, adapter_value


@torch.no_grad()
def save_perturbed(
    config: Any, settings: ModelConfig, folder: Path, seed: int, needs: Collection[str] = (), is_sharp: bool = False
) -> None:
    """Random weights, none of them zero or constant: a fault could hide behind those.

    A model that `is_sharp` has logits of about 1. Otherwise it predicts almost evenly, as any other random one does.
    """
    transformers_logging.disable_progress_bar()
    auto_class, to_build = class_and_config(config, settings, needs if is_classifier(config) else ())
    with get_platform("cpu").seeded(seed):
        model = auto_class.from_config(to_build, **_options(settings))
        noise = model.get_input_embeddings().weight.size(1) ** -0.5 if is_sharp else NOISE
        for param in model.parameters():
            param += noise * torch.randn_like(param)
    model.save_pretrained(folder)


def load_stock(
    config: Any,
    settings: ModelConfig,
    dtype: torch.dtype = torch.float32,
    needs: Collection[str] = (),
    is_without_dropout: bool = False,
    is_shrunk: bool = False,
    moves_adapters: bool = True,
) -> nn.Module:
    """Quantised weights are plain ones, with the values of their codes."""
    transformers_logging.disable_progress_bar()
    like = build_on_meta(config, settings, dtype, needs)
    options = _options(settings) | {"dtype": dtype, "use_kernels": False}
    if dtype != torch.float32:  # the grouped product is among the kernels in doubt, and refuses some widths
        options.setdefault("experts_implementation", "eager")
    (auto_class, to_build), new = class_and_config(config, settings, needs), new_token_ids(settings)
    if new is not None:
        _copy_vocabulary(load_model_config(settings.model_copy(update={"add_tokens": (), "adapter": None})), to_build)
    with _without_report() if "values" in needs else nullcontext():
        if quantisation := vars(to_build).pop("quantization_config", None):
            weights = _dequantised(settings.path, quantisation)
            model = type(like).from_pretrained(None, config=to_build, state_dict=weights, **options)
        else:
            model = auto_class.from_pretrained(settings.path, config=to_build, **options, **pinned(settings.path))
    if new is not None:
        _add_rows(model, like, new)
        _copy_vocabulary(config, model.config)
    _round(model, like, settings, is_shrunk)
    if is_without_dropout:
        disable_dropout(model)
    model = prepared(model, settings.model_copy(update={"quantize": "none"}), is_shrunk=is_shrunk)
    if settings.adapter:
        set_peft_model_state_dict(model, stored_tensors(settings.adapter, stock_model(model)))
    for name, param in model.named_parameters() if moves_adapters else ():
        if (value := adapter_value(name, param.shape)) is not None:
            param.data.copy_(value)
    return model.train()


def _dequantised(model_path: str, quantisation: Mapping[str, Any]) -> dict[str, Tensor]:
    """transformers' own way fails on a last block that is not full, as DeepSeek has."""
    tensors = {key: each.whole() for key, each in open_stored_tensors(model_path).items()}
    for key in list(tensors):
        if key.endswith("_scale_inv"):
            codes, scales = tensors[own := key.removesuffix("_scale_inv")], tensors.pop(key)
            scales = torch.atleast_2d(powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float())
            for dim, size in zip((-2, -1), quantisation.get("weight_block_size") or (), strict=False):
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, codes.size(dim))
            tensors[own] = codes.float() * scales
        elif key.endswith("activation_scale"):
            del tensors[key]
        elif key.endswith("_blocks") and f"{(own := key.removesuffix('_blocks'))}_scales" in tensors:
            tensors[own] = convert_moe_packed_tensors(tensors.pop(key), tensors.pop(f"{own}_scales"))
        elif (own := key.partition(".quant_state.bitsandbytes__")[0]) != key:
            state = {each: tensors.pop(each) for each in list(tensors) if each.startswith(f"{own}.")}
            tensors[own] = stored_values(tensors[own], state)
    return tensors


@torch.no_grad()
def _round(model: nn.Module, like: nn.Module, settings: ModelConfig, is_shrunk: bool) -> None:
    """The weights that the run quantises as they load. A shrunk model's files have none that are so already."""
    stored = {} if is_shrunk else formats_in_config(like)
    for name, format in formats_of(prepared(like, settings, is_shrunk=is_shrunk)).items():
        if format != stored.get(stock_name(name)):
            weight = format.oriented(model.get_parameter(stock_name(name)))
            for matrix in weight if weight.ndim == 3 else [weight]:
                codes, scales = format.encode(matrix.to(get_platform().device))
                matrix.copy_(format.decode(codes.contiguous(), scales, torch.float32))


@torch.no_grad()
def _add_rows(model: nn.Module, like: nn.Module, new: range) -> None:
    sizes = {
        model.get_parameter(name): len(param)
        for prefix, table in vocabulary_tables(like).items()
        for name, param in table.named_parameters(prefix)
    }
    for table, size in sizes.items():
        mean = table[: new.start].double().mean(0).to(table.dtype)
        table.data = torch.cat([table, mean.expand(size - len(table), *mean.shape)])
        if table.ndim > 1:
            table[new.start : new.stop] = mean


def _copy_vocabulary(source: Any, target: Any) -> None:
    for own, other in ((source, target), (source.get_text_config(decoder=True), target.get_text_config(decoder=True))):
        other.update({key: value for key, value in vars(own).items() if "vocab_size" in key})


@contextmanager
def _without_report() -> Iterator[None]:
    """It would say that a causal model's files lack the value head."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)


def _options(settings: ModelConfig) -> dict[str, Any]:
    return {"dtype": torch.float32, "trust_remote_code": settings.trust_remote_code, **kernel_choices(settings)}
