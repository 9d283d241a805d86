"""From a stock model to the one that is trained: adapters on, weights frozen and quantised, unused towers out."""

import difflib
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn

from hyper_parallel.config import LoraSettings, ModelConfig
from hyper_parallel.core.modules import enclosing
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.analysis.unused_parts import unused_parts
from hyper_parallel.models.building.build import build_on_meta, load_model_config
from hyper_parallel.models.building.lora import add_adapters, also_excluding, is_of_adapter, not_adaptable, stock_name
from hyper_parallel.models.building.quantisation import formats_asked, formats_in_config
from hyper_parallel.models.building.stored_adapter import lora_within, parts_without_adapters
from hyper_parallel.models.building.tokenizer import new_token_ids
from hyper_parallel.models.quant.formats import WeightFormat
from hyper_parallel.models.quant.held import mark
from hyper_parallel.models.structure import LeftOut, vocabulary_tables

_FINEST_BLOCK = 1, 2


def build_described(settings: ModelConfig, dtype: torch.dtype, needs: Collection[str] = ()) -> nn.Module:
    """The model that `settings` describe, on the meta device."""
    return prepared(build_on_meta(load_model_config(settings), settings, dtype, needs), settings)


def prepared(
    stock: Any, settings: ModelConfig, stored: Mapping[str, WeightFormat] | None = None, is_shrunk: bool = False
) -> nn.Module:
    """`stock` is changed, and its frozen weights are marked with their formats.

    Args:
        stored: The formats that its files have. By default they are told from its config.
        is_shrunk: It may lack what `model.freeze` names, and is too narrow to be cut along whole blocks.
    """
    formats, frozen = _formats(stock, settings, stored), _frozen(stock, settings, is_shrunk)
    lora, never_run = lora_for(stock, settings), _never_run(stock, settings)
    try:
        model = add_adapters(stock, lora) if lora else stock
    except ConfigError as error:
        if not (settings.add_tokens and "trainable_token" in str(error)):
            raise
        raise ConfigError(
            "model.add_tokens trains rows of the embedding and the head, which peft cannot do under an adapter. "
            "Leave them out of model.lora.target_modules, or move them to model.lora.modules_to_save."
        ) from None
    for name, param in model.named_parameters(remove_duplicate=False):
        is_asked_for = settings.towers is True and settings.freeze == "auto" and ".modules_to_save." in name
        if _is_within(stock_name(name), never_run if is_asked_for else frozen):
            param.requires_grad_(False)
    for name in _quantisable(model) & {name for name, _ in model.named_parameters() if stock_name(name) in formats}:
        format = formats[stock_name(name)]
        mark(model, name, format.fitted(*_FINEST_BLOCK) if is_shrunk else format)
    for name in never_run if settings.init == "pretrained" else ():  # else the model alone has their values
        if not any(is_of_adapter(own) for own, _ in stock.get_submodule(name).named_parameters()):
            stock.set_submodule(name, LeftOut(name, stock.get_submodule(name)))
    return model


def lora_for(stock: Any, settings: ModelConfig) -> LoraSettings | None:
    """`model.lora`, kept out of the frozen towers, and with the rows of the added tokens trained."""
    if (lora := settings.lora) is None:
        return None
    lora = lora_within(stock, lora, settings.adapter) if settings.adapter else lora
    given, changes = lora.model_extra or {}, dict[str, Any]()
    frozen = _frozen(stock, settings, may_match_nothing=True)
    towers = [name for name in unused_parts(stock) if _is_within(name, frozen)]
    if unused := parts_without_adapters(settings.adapter, towers):
        spared = not_adaptable(stock) if lora.target_modules == "all-linear" else None
        changes["exclude_modules"] = also_excluding(given.get("exclude_modules", spared), unused)
    if not settings.adapter and (rows := _trained_rows(stock, given, new_token_ids(settings))):
        changes["trainable_token_indices"] = rows
    return lora.model_copy(update=changes)


def _formats(stock: Any, settings: ModelConfig, stored: Mapping[str, WeightFormat] | None) -> dict[str, WeightFormat]:
    if settings.quantize == "none" or settings.init == "random":
        return {}
    stored = formats_in_config(stock) if stored is None else stored
    if settings.quantize == "auto":
        return dict(stored)
    # To quantise again in the same format would only add to the error.
    return formats_asked(stock, settings.quantize) | {
        n: each for n, each in stored.items() if each.name == settings.quantize
    }


def _quantisable(model: nn.Module) -> set[str]:
    """Frozen, and neither the original of a trained copy nor a matrix that peft adds an adapter to in place."""
    summed = {each.get_param() for each in model.modules() if isinstance(each, ParamWrapper)}
    return {
        name
        for name, param in model.named_parameters()
        if not (param.requires_grad or is_of_adapter(name) or ".original_module." in name)
        if not (param in summed and param.ndim == 2)
    }


def _never_run(stock: Any, settings: ModelConfig) -> list[str]:
    """The towers and their projectors, or in a run with images those for sound."""
    return [name for name in unused_parts(stock) if settings.towers is not True or "audio" in name]


def _frozen(stock: nn.Module, settings: ModelConfig, may_match_nothing: bool) -> set[str]:
    """What is never run, and what `model.freeze` names by its whole path or by the end of that."""
    if settings.freeze == "auto":
        return set(unused_parts(stock))
    parts = (*stock.named_modules(remove_duplicate=False), *stock.named_parameters(remove_duplicate=False))
    names, found = [name for name, _ in parts if name], set(_never_run(stock, settings))
    for glob in settings.freeze:
        matching = {name for name in names if fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")}
        if not (matching or may_match_nothing):
            nearest = difflib.get_close_matches(glob, {*names, *(name.rpartition(".")[2] for name in names)}, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "`hyper-parallel plan` lists the parameters."
            raise ConfigError(f"model.freeze names {glob}, which matches nothing in {type(stock).__name__}. {hint}")
        found |= matching
    return found


def _is_within(name: str, parts: Collection[str]) -> bool:
    return name in parts or enclosing(name, parts) is not None


def _trained_rows(stock: Any, given: Mapping[str, Any], new: range | None) -> Any:
    """peft reads a list as the embedding's rows alone. An untied head would then never learn to write them."""
    listed, saved = given.get("trainable_token_indices"), given.get("modules_to_save") or ()
    if not new or not isinstance(listed, list | dict | None):
        return listed
    embedding, head, tables = stock.get_input_embeddings(), stock.get_output_embeddings(), vocabulary_tables(stock)
    whole = {
        table for name, table in tables.items() if name.endswith(saved if isinstance(saved, str) else tuple(saved))
    }
    if getattr(stock.config, "tie_word_embeddings", False):  # peft gives the head the embedding's rows
        whole |= {head, *([embedding] if head in whole else [])}
    names = [name for name, table in tables.items() if table not in whole]
    rows = dict(listed) if isinstance(listed, dict) else {}
    for name in names:
        key = next((each for each in rows if name.endswith(each)), name)
        own = listed if isinstance(listed, list) and stock.get_submodule(name) is embedding else rows.get(key, [])
        rows[key] = [*own, *(each for each in new if each not in own)] if isinstance(own, list) else own
    return rows
