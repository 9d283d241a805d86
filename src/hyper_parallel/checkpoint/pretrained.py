"""`save_pretrained` for a model on any layout."""

import copy
import inspect
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from accelerate.utils import convert_file_size_to_int
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.model_files import Fetch, ModelFiles
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.checkpoint.whole_model import WholeModel
from hyper_parallel.config import Strategy
from hyper_parallel.core.communication.agreement import broadcast_json
from hyper_parallel.core.torch_private import without_compile
from hyper_parallel.disk import published_into
from hyper_parallel.distributed.apply import has_plan, plan_of
from hyper_parallel.errors import ConfigError, RunError
from hyper_parallel.models.structure import stock_model
from hyper_parallel.models.transformers_private import saves_only_adapters

logger = logging.getLogger(__name__)

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_STREAMED = {"max_shard_size", "save_original_format", "is_main_process"}
_IDLE = {"safe_serialization", "save_peft_format", "token"}  # in transformers too, for a whole model that stays here
_SILENT_WAIT_S = 10.0

_sources: WeakKeyDictionary[nn.Module, WeightSource] = WeakKeyDictionary()


def save_with_source(model: nn.Module, source: WeightSource) -> None:
    """For a model that lacks some stock tensors, which `save_pretrained` is then to copy."""
    _sources[model] = source


def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write `model` as stock transformers or peft loads it. Call it on every rank; all return once it is there.

    Rank 0 writes, and holds a tensor at a time, or the adapters. Other files in `folder` stay.

    Args:
        options: Those of the model's own `save_pretrained`. For one that only that method knows, such as `variant`,
            rank 0 has to hold the whole model, and warns.
    """
    model = without_compile(model)
    if not hasattr(type(model), "save_pretrained"):
        raise ConfigError(f"{type(model).__name__} has no save_pretrained. Pass the transformers or peft model in it.")
    if not dist.is_initialized() or options.get("state_dict") is not None:
        type(model).save_pretrained(model, folder, **options)
        return
    if options.get("distributed_checkpoint"):
        raise ConfigError("distributed_checkpoint=True is for models that transformers has sharded. Leave it out.")
    if any(param.is_meta for param in model.parameters()):
        raise ConfigError("The model is on the meta device, so it has no weights to save. Load them first.")
    _await_all_ranks((plan_of(model).strategy if has_plan(model) else Strategy()).timeout_s)
    if not broadcast_json(bool(options.get("is_main_process", True)), dist.group.WORLD):
        raise ConfigError("Rank 0 writes the model, and was given is_main_process=False. Leave that out.")

    whole = WholeModel(model)
    if isinstance(model, PeftModel) or saves_only_adapters(model):
        _save_gathered(whole, Path(folder), options, is_saved_with_adapter(whole.as_stock()))
    elif obstacle := _obstacle_to_streaming(model, options):
        if model in _sources:
            raise ConfigError(
                f"This model has quantised or left-out parts, and cannot be saved with {obstacle}. Drop it."
            )
        if dist.get_rank() == 0:
            logger.warning("Because of %s, rank 0 gathers the whole model to save it.", obstacle)
        _save_gathered(whole, Path(folder), options, lambda *_: True)
    else:
        _save_streamed(whole, _sources.get(model), Path(folder), options)


def is_saved_with_adapter(model: Any) -> Callable[[str, Tensor], bool]:
    """All that peft may pick from. The base model's matrices, which it never saves, are the bulk."""
    stock = stock_model(model)
    tables = filter(None, (stock.get_input_embeddings(), stock.get_output_embeddings()))
    of_tables = {param for table in tables for param in table.parameters()}

    def is_needed(name: str, tensor: Tensor) -> bool:
        is_adapter = not model.peft_config.keys().isdisjoint(name.split("."))
        return is_adapter or tensor.requires_grad or tensor.ndim < 2 or tensor in of_tables

    return is_needed


def _obstacle_to_streaming(model: Any, options: dict[str, Any]) -> str | None:
    if type(model).save_pretrained is not PreTrainedModel.save_pretrained:
        return f"{type(model).__name__}'s own save_pretrained"
    if getattr(model, "hf_quantizer", None):
        return "its quantized weights"
    parameters = inspect.signature(PreTrainedModel.save_pretrained).parameters
    changed = (name for name, value in options.items() if name not in parameters or value != parameters[name].default)
    return next((f"{name}=" for name in changed if name not in _STREAMED | _IDLE), None)


def _save_streamed(whole: WholeModel, source: WeightSource | None, folder: Path, options: dict[str, Any]) -> None:
    stock = whole.as_stock()
    if source is None:
        source = WeightSource.as_it_is(stock, options.get("save_original_format", True))
    files = ModelFiles(source, whole.tensors)
    file_bytes = _bytes_in(options.get("max_shard_size", "50GB"))

    def write(fetch: Fetch) -> None:
        with _writing(folder), published_into(folder, _WEIGHT_FILE.fullmatch) as draft:
            if stock.can_generate():
                generation = copy.copy(stock.generation_config)
                generation.compile_config = None
                generation.to_json_file(draft / GENERATION_CONFIG_NAME)  # its own way refuses many published ones
            files.write(draft, fetch, file_bytes)

    whole.stream(files.fetches(), write)


def _save_gathered(
    whole: WholeModel, folder: Path, options: dict[str, Any], is_needed: Callable[[str, Tensor], bool]
) -> None:
    """With the model's own method."""
    needed = {whole.tensors[name]: name for name in whole.names_in_parts() if is_needed(name, whole.tensors[name])}

    def write(fetch: Fetch) -> None:
        values = {like: nn.Parameter(fetch(name, like.dtype), like.requires_grad) for like, name in needed.items()}
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)  # transformers would only log that it is a file
            whole.as_stock(values).save_pretrained(str(folder), **options)

    whole.stream([(name, like.dtype) for like, name in needed.items()], write)


def _bytes_in(size: int | str) -> int:
    try:
        return convert_file_size_to_int(size)
    except ValueError:
        raise ConfigError(f"max_shard_size={size!r} is no size. Give bytes, or a size such as '5GB'.") from None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"The model could not be written to {folder}: {error}.") from None


def _await_all_ranks(timeout_s: float) -> None:
    """Through the store: a collective would be taken for whichever one the ranks that are missing have gone on to."""
    world = dist.group.WORLD
    assert world is not None
    store, key, start = world.get_group_store(), "hyper-parallel/save_pretrained", time.monotonic()
    arrivals = store.add(key, 1)
    everyone = arrivals + -arrivals % world.size()
    # Rank 0 is the one that scripts call it on, and is to give up before the ranks that wait for it elsewhere.
    patience_s, is_quiet = timeout_s / 2 if world.rank() == 0 else timeout_s, world.rank() > 0
    while (arrivals := store.add(key, 0)) < everyone:
        fact = f"{everyone - arrivals} of {world.size()} ranks have not called save_pretrained"
        way_out = "Each holds a part of the weights, so call it on every rank."
        if (waited_s := time.monotonic() - start) > patience_s:
            store.add(key, -1)
            raise RunError(f"After {patience_s:g} s, {fact}. {way_out}")
        if waited_s > _SILENT_WAIT_S and not is_quiet:
            logger.warning("%s yet. %s", fact, way_out)
            is_quiet = True
        time.sleep(0.05)
