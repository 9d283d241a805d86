"""Low-rank adapters through peft, also on a model that has no weights yet."""

import copy
import dataclasses
import difflib
import re
import warnings
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from hyper_parallel.config import LoraSettings
from hyper_parallel.core.hub_kernels import import_bitsandbytes_without_its_kernel
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.initial_values import given_memory, seed_for
from hyper_parallel.models.projections import as_projection
from hyper_parallel.models.structure import find_towers, left_out, stock_model, value_head, vocabulary_tables
from hyper_parallel.platform import Platform

ADAPTER = "default"
_TIES_ATTRIBUTE = "_hyper_parallel_tied_factors"

# The other fields derive adapters from weights or data, or change the model in ways that loading cannot follow.
_SUPPORTED_FIELDS = {
    "alpha_pattern",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "fan_in_fan_out",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "task_type",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
}
_OUR_NAMES = {"lora_alpha": "alpha", "lora_dropout": "dropout"}
_CHOICE = re.compile(r"\((?:\?:|(?!\?))([^()\[\]]*\|[^()\[\]]*)\)(?![*+{])")  # such as (q_proj|v_proj)
_WRAPPER_NAMES = re.compile(
    rf"^base_model\.model\.|(?<=\.)(base_layer|token_adapter|original_module|modules_to_save\.{ADAPTER})\."
)
_OF_ADAPTER = re.compile(r"(^|\.)(lora_|modules_to_save\.|trainable_tokens_)")


def add_adapters(model: nn.Module, settings: LoraSettings) -> PeftModel:
    """Freeze `model` and wrap it. The adapters have the type of the layers that they adapt."""
    import_bitsandbytes_without_its_kernel()
    task = "CAUSAL_LM" if value_head(model) is None else "SEQ_CLS"  # for which peft trains and saves the head
    fields = {"task_type": task, **_checked_extra_fields(settings, task)}
    if settings.target_modules == "all-linear" and "exclude_modules" not in fields:
        fields["exclude_modules"] = not_adaptable(model) or None
    _check_token_indices(model, fields.get("trainable_token_indices"))
    try:
        config = LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha,
            lora_dropout=settings.dropout,
            target_modules=copy.copy(settings.target_modules),
            **fields,
        )
        with next(model.parameters()).device, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(was matched|were excluded|did not match)")  # see `unmatched_names`
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft corrects it for each layer
            adapted = get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, TypeError, re.error) as error:
        raise ConfigError(f"model.lora does not suit {type(model).__name__}: {error}") from None
    for layer in (module for module in adapted.modules() if isinstance(module, LoraLayer)):
        base = next(layer.get_base_layer().parameters())
        for name, param in layer.named_parameters():
            if name.startswith("lora_") and param.is_meta and base.is_floating_point():  # peft casts only real ones
                param.data = param.data.to(base.dtype)
    vars(adapted)[_TIES_ATTRIBUTE] = _separate_tied_factors(adapted)
    return adapted


def also_excluding(excluded: str | Sequence[str] | None, modules: Sequence[str]) -> str:
    """peft's `exclude_modules`, with these whole paths and all that is in them."""
    own = rf"({'|'.join(map(re.escape, modules))})(\..*)?"
    if not excluded:
        return own
    pattern = excluded if isinstance(excluded, str) else rf"(.*\.)?({'|'.join(map(re.escape, excluded))})"
    return pattern if own in pattern else f"{pattern}|{own}"


def unmatched_names(model: PeftModel, settings: LoraSettings) -> list[str]:
    """A message for each name that matches nothing. peft is content if one of a list does."""
    stock, config, given = stock_model(model), model.peft_config[ADAPTER], settings.model_extra or {}
    modules = [(stock_name(name), module) for name, module in stock.named_modules()]
    in_towers = [each for name, part in left_out(stock).items() for each in dict(part.named_modules(prefix=name))]
    layers = [(name, module) for name, module in modules if isinstance(module, LoraLayer)]
    adapted = [".".join(filter(None, (_unwrapped(name), getattr(each, "parameter_name", "")))) for name, each in layers]
    saved = [name for name, module in modules if isinstance(module, ModulesToSaveWrapper)]
    everything = [name for name, _ in modules if ".lora_" not in name] + in_towers
    adapted += in_towers  # so that a list which was written for images too can stay

    in_loaded_towers = [name for tower in find_towers(stock).values() for name, _ in tower.named_modules()]
    found = []

    def check(
        key: str, wanted: Iterable[Any], pattern: str, among: list[str], what: str, is_regex: bool = False
    ) -> None:
        for each in wanted:
            if not any(map(re.compile(pattern.format(each if is_regex else re.escape(str(each)))).fullmatch, among)):
                nearest = difflib.get_close_matches(str(each), {name.rpartition(".")[2] for name in everything}, n=1)
                hint = (
                    f"Did you mean {nearest[0]}?" if nearest and nearest != [each] else "Correct it, or leave it out."
                )
                if key == "target_modules" and any(each in name.split(".") for name in in_loaded_towers):
                    hint = "It is in a frozen tower. Set model.freeze=[] to adapt that, or leave it out."
                if key == "exclude_modules" and is_regex and nearest:
                    hint = f"Text is a pattern for whole paths. Write names as a list, such as [{nearest[0]}]."
                found.append(
                    f"model.lora.{key} names {each}, which matches no {what} of {type(stock).__name__}. {hint}"
                )

    at_end = r"(.*\.)?({})"
    # peft turns the names that experts have in their files into parameters of the fused ones.
    is_converted = set(config.target_parameters or ()) - set(_listed(given.get("target_parameters")))
    if not isinstance(settings.target_modules, str):
        left = [name for name in settings.target_modules if not is_converted or name in config.target_modules]
        check("target_modules", left, at_end, adapted + saved, "adapted module")
    elif not is_converted:
        for choice in _CHOICE.finditer(whole := f"({settings.target_modules})"):
            before, after = (
                part.replace("{", "{{").replace("}", "}}")
                for part in (whole[: choice.start(1)], whole[choice.end(1) :])
            )
            names = filter(None, choice[1].split("|"))
            with suppress(re.error):  # a flag or an escape that holds only in the whole pattern
                check("target_modules", names, before + "{}" + after, adapted + saved, "adapted module", is_regex=True)
    check("target_parameters", _listed(given.get("target_parameters")), at_end, adapted, "adapted parameter")
    check("modules_to_save", _listed(given.get("modules_to_save")), ".*{}", everything, "module")
    is_regex = isinstance(excluded := given.get("exclude_modules"), str)
    check("exclude_modules", _listed(excluded), "{}" if is_regex else at_end, everything, "module", is_regex)
    for key in ("rank_pattern", "alpha_pattern"):
        check(key, given.get(key) or (), at_end, adapted, "adapted module", is_regex=True)
    check(
        "layers_pattern", _listed(given.get("layers_pattern")), at_end + r"\.\d+\..*", adapted, "layers", is_regex=True
    )
    check("layers_to_transform", _listed(given.get("layers_to_transform")), r".*\.{}\..*", adapted, "adapted layer")
    return found


def tied_factors(model: nn.Module) -> dict[str, str]:
    """The names of the head's factors that are transposes of the embedding's, with the names of those."""
    return vars(model).get(_TIES_ATTRIBUTE, {})


def refuse_shared_adapters(model: nn.Module) -> None:
    """For a model that the caller has wrapped. peft ties adapters by letting two parameters share their memory."""
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and layer.kwargs.get("tied_adapter"):
            raise ConfigError(
                f"ensure_weight_tying has the adapter of {stock_name(name)} share its memory with the embedding's, "
                "which sharding would end. Use `hyper-parallel train`, which keeps them tied, or put the embedding "
                "in modules_to_save in place of target_modules."
            )


def is_of_adapter(name: str) -> bool:
    """Whether peft has added this tensor to the stock model."""
    return bool(_OF_ADAPTER.search(name))


def trained_rows(model: nn.Module) -> Iterator[tuple[str, str, list[int]]]:
    """Each tensor that holds some rows of a table, with the stock name of that table and the rows' numbers."""
    names = {module: name for name, module in model.named_modules()}
    for layer, prefix in names.items():
        if isinstance(layer, TrainableTokensLayer):
            table = stock_name(f"{names[layer.tied_adapter or layer]}.weight")
            for kind in ("delta", "original"):
                yield f"{prefix}.trainable_tokens_{kind}.{ADAPTER}", table, layer.token_indices[ADAPTER]


def table_with_frozen_rows(model: nn.Module, ids: Collection[int]) -> str | None:
    """The stock name of one in which these tokens are not trained, if there is any."""
    for name, table in vocabulary_tables(stock_model(model)).items():
        if ".modules_to_save." in name or ".original_module" in name or ".base_layer" in name:
            continue  # the wrapper around it tells
        rows = getattr(getattr(table, "token_adapter", None), "token_indices", {ADAPTER: ids})[ADAPTER]
        trained = [own for own, param in table.named_parameters() if param.requires_grad and "lora_" not in own]
        if not (trained and set(ids) <= set(rows)):
            return stock_name(name)
    return None


def stock_name(name: str) -> str:
    """The name, in the model without adapters, of the tensor that this one starts as."""
    return _WRAPPER_NAMES.sub("", name)


def draw_adapters(
    model: PeftModel, wanted: Container[str], seed: int, platform: Platform, whole_weight: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """peft's initial values for the `wanted` adapters of a meta `model`. DoRA asks for the `whole_weight`."""
    config, shared = model.peft_config[ADAPTER], _draw_tied_factors(model, seed, platform)
    for prefix, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        tensors = {name: param for name, param in layer.named_parameters(prefix) if name.startswith(f"{prefix}.lora_")}
        if not any(name in wanted for name in tensors):
            continue
        if config.use_dora:
            weight_name = f"{prefix}.base_layer.weight"
            base = {weight_name: layer.get_base_layer().weight}
        with given_memory(tensors, platform), platform.seeded(seed_for(prefix, seed)), torch.no_grad():
            _reset(layer, config)
            for name in tensors.keys() & shared.keys():
                tensors[name].copy_(shared[name])
            values = {name: tensor.data for name, tensor in tensors.items()}
            if config.use_dora:
                with given_memory(base, platform):
                    base[weight_name].copy_(whole_weight(weight_name))
                    values[f"{prefix}.lora_magnitude_vector.{ADAPTER}.weight"] = _dora_magnitude(layer, config)
        yield from values.items()


def adapter_keys(model: PeftModel) -> dict[str, str]:
    """The keys of an adapter file, and the names of the model's tensors that they hold."""
    stand_ins = {name: torch.empty(t.shape, device="meta") for name, t in model.state_dict(keep_vars=True).items()}
    name_of = {id(stand_in): name for name, stand_in in stand_ins.items()}
    saved = get_peft_model_state_dict(model, stand_ins, save_embedding_layers=False)
    return {key: name_of[id(stand_in)] for key, stand_in in saved.items()}


def save_adapter_config(model: PeftModel, folder: Path, base: Path | None = None) -> None:
    """`base` is where the base model will be, if that is not where it came from."""
    config = copy.copy(model.peft_config[ADAPTER])
    config.inference_mode = True
    source = Path(config.base_model_name_or_path)
    if base or source.exists():  # so that the adapter loads from any working directory
        config.base_model_name_or_path = str((base or source).resolve())
    config.save_pretrained(str(folder))


def not_adaptable(model: nn.Module) -> list[str]:
    """Routers that return more than a product, and the layers that state-space kernels read without calling."""
    return [
        f"{prefix}.{name}"
        for prefix, parent in model.named_modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear)
        if not as_projection(layer) or (name == "out_proj" and hasattr(parent, "A_log"))
    ]


def _check_token_indices(model: Any, given: Any) -> None:
    size = model.config.get_text_config(decoder=True).vocab_size
    for ids in () if given is None else given.values() if isinstance(given, dict) else [given]:
        are_ids = isinstance(ids, list) and ids and all(type(each) is int and 0 <= each < size for each in ids)
        if not are_ids or len(set(ids)) < len(ids):
            raise ConfigError(
                f"model.lora.trainable_token_indices has {ids}. Give a list of different token ids below {size:,}, "
                "or such a list for each table: {embed_tokens: [2], lm_head: [2]}."
            )


def _listed(value: Any) -> list[Any]:
    return [] if value in (None, "") else [value] if isinstance(value, str | int) else list(value)


def _unwrapped(name: str) -> str:
    return name.removesuffix(".base_layer")


def _separate_tied_factors(model: PeftModel) -> dict[str, str]:
    """Give the head's factors memory of their own, so that each can be split as its layer is."""
    names, ties = {module: name for name, module in model.named_modules()}, {}
    for layer, name in names.items():
        if isinstance(layer, LoraLayer) and layer.kwargs.pop("tied_adapter", None):
            for own, other in ("AB", "BA"):
                factor = getattr(layer, f"lora_{own}")[ADAPTER]
                factor.weight = nn.Parameter(factor.weight.detach().clone(memory_format=torch.contiguous_format))
                table = f"{names[model.get_input_embeddings()]}.lora_embedding_{other}.{ADAPTER}"
                ties[f"{name}.lora_{own}.{ADAPTER}.weight"] = table
    return ties


@torch.no_grad()
def _draw_tied_factors(model: PeftModel, seed: int, platform: Platform) -> dict[str, Tensor]:
    """peft initialises the head last, so both sides start as it does."""
    values: dict[str, Tensor] = {}
    for name, table in tied_factors(model).items():
        prefix = name.partition(".lora_")[0]
        layer = model.get_submodule(prefix)
        tensors = {own: param for own, param in layer.named_parameters(prefix) if own.startswith(f"{prefix}.lora_")}
        with given_memory(tensors, platform), platform.seeded(seed_for(prefix, seed)):
            _reset(layer, model.peft_config[ADAPTER])
            values |= {name: tensors[name].data, table: tensors[name].data.T}
    return values


def _reset(layer: LoraLayer, config: LoraConfig) -> None:
    for factors in (layer.lora_A, layer.lora_B):
        for factor in factors.values():
            factor.reset_parameters()
    for table in (*layer.lora_embedding_A.values(), *layer.lora_embedding_B.values()):
        table.normal_()
    layer.reset_lora_parameters(ADAPTER, config.init_lora_weights)


def _dora_magnitude(layer: LoraLayer, config: LoraConfig) -> Tensor:
    on_meta = layer.lora_magnitude_vector[ADAPTER]
    layer.lora_variant[ADAPTER].init(layer, adapter_name=ADAPTER, config=config)
    magnitude, layer.lora_magnitude_vector[ADAPTER] = layer.lora_magnitude_vector[ADAPTER].weight.data, on_meta
    return magnitude


def _checked_extra_fields(settings: LoraSettings, task: str) -> dict:
    extra = dict(settings.model_extra or {})
    fields = {field.name for field in dataclasses.fields(LoraConfig)}
    for key in extra:
        if key in _OUR_NAMES or key not in fields:
            nearest = [_OUR_NAMES.get(match, match) for match in difflib.get_close_matches(key, fields, n=1)]
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise ConfigError(f"model.lora.{key} is not a config key.{hint}")
        if key not in _SUPPORTED_FIELDS and extra[key] != getattr(LoraConfig(), key):
            supported = ", ".join(sorted(_SUPPORTED_FIELDS))
            raise ConfigError(f"model.lora.{key} is not supported. Of peft's other fields, these are: {supported}.")
        if isinstance(getattr(LoraConfig(), key), bool) and key != "init_lora_weights" and isinstance(extra[key], str):
            raise ConfigError(f"model.lora.{key}={extra[key]} is text. Write true or false, without quotes.")
    for key, allowed in (("init_lora_weights", (True, False, "gaussian")), ("task_type", (task,))):
        if extra.get(key, allowed[0]) not in allowed:
            choices = ", ".join(map(str, allowed))
            raise ConfigError(f"model.lora.{key}={extra[key]} is not supported. Use one of {choices}.")
    if isinstance(extra.get("modules_to_save"), str):
        extra["modules_to_save"] = [extra["modules_to_save"]]
    return copy.deepcopy(extra)  # peft adds to the lists and patterns that it is given
