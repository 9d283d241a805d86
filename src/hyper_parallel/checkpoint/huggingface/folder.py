"""A folder that stock transformers or peft loads, written one tensor at a time from wherever the tensors are."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS_NAME
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.card import CARD_NAME, card_of_export
from hyper_parallel.checkpoint.huggingface.model_files import Fetch, ModelFiles
from hyper_parallel.checkpoint.huggingface.safetensors_files import write_file
from hyper_parallel.checkpoint.huggingface.source import WeightSource
from hyper_parallel.disk import published
from hyper_parallel.errors import RunError
from hyper_parallel.models.building.lora import save_adapter_config, stock_name
from hyper_parallel.models.building.stored_adapter import BASE_SETTINGS_NAME

logger = logging.getLogger(__name__)

_BASE_FOLDER = "base"
BASE_CONFIG_FOLDER = "base_config"
"""Beside an adapter whose base was trained with another config than its files have."""

_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class HubFolder:
    """The stock weights, or an adapter. An adapter comes with its base if that was drawn at random."""

    def __init__(
        self,
        source: WeightSource,
        tensors: Mapping[str, Tensor],
        adapter_keys: Mapping[str, str],
        dtype: torch.dtype | None,
    ) -> None:
        """`tensors` are like those that can be fetched. `adapter_keys` is empty for a plain model."""
        self._source, self._dtype, self._adapter_keys = source, dtype, adapter_keys
        self._names = {stock_name(name): name for name in tensors if ".modules_to_save." not in name}
        self._weights = None if adapter_keys and source.tensors else ModelFiles(source, self._names, dtype)
        self._adapter = {key: tensors[name].to("meta", dtype) for key, name in adapter_keys.items()}

    def fetches(self) -> Iterator[tuple[str, torch.dtype]]:
        """What `write` fetches, in its order."""
        if self._weights:
            yield from ((self._names[name], dtype) for name, dtype in self._weights.fetches())
        yield from self._adapter_fetches()

    def write(
        self, folder: Path, model: nn.Module, fetch: Fetch, files: Mapping[str, bytes], step: int | None = None
    ) -> None:
        """`folder` appears whole or not at all. `files` are the tokenizer and the like, by their paths in it."""
        buffers = {name for name, _ in self._source.stock.named_buffers(remove_duplicate=False)}

        def fetch_finite(name: str, dtype: torch.dtype) -> Tensor:
            value = fetch(name, dtype)
            if stock_name(name) not in buffers:  # a mask or a bound may be infinite by design
                _check_finite(name, value, folder)
            return value

        files, note = dict(files), self._note()
        card = files.pop(CARD_NAME, None)
        try:
            with published(folder) as draft:
                if self._weights:
                    into, of_adapter = (
                        draft / _BASE_FOLDER if self._adapter else draft,
                        (BASE_CONFIG_FOLDER, BASE_SETTINGS_NAME),
                    )
                    _write_files(
                        into, {name: content for name, content in files.items() if not name.startswith(of_adapter)}
                    )
                    self._weights.write(into, lambda name, to: fetch_finite(self._names[name], to))
                if self._adapter:
                    # With a config, transformers would look for a whole model here.
                    _write_files(draft, {name: content for name, content in files.items() if name != CONFIG_NAME})
                    values = (fetch_finite(*each) for each in self._adapter_fetches())
                    write_file(draft / ADAPTER_WEIGHTS_NAME, self._adapter, values)
                    save_adapter_config(model, draft, base=folder / _BASE_FOLDER if self._weights else None)
                if card:
                    (draft / CARD_NAME).write_bytes(card_of_export(card, bool(self._adapter), step, note))
        except OSError as error:
            raise RunError(f"The model could not be written to {folder}: {error}.") from None
        if note:
            logger.warning("%s", note)

    def _note(self) -> str | None:
        if not (self._weights and self._weights.is_dequantised):
            return None
        dtype = self._dtype or self._source.dtype
        return f"The quantised weights are dequantised: the export is in {_TYPE_NAMES.get(dtype, dtype)}."

    def _adapter_fetches(self) -> Iterator[tuple[str, torch.dtype]]:
        return ((name, self._adapter[key].dtype) for key, name in self._adapter_keys.items())


def _check_finite(name: str, value: Tensor, folder: Path) -> None:
    if not (value.is_floating_point() and value.numel()):
        return
    if not torch.stack(torch.aminmax(value.float() if value.itemsize == 1 else value)).isfinite().all():
        way_out = (
            "fp16 ends at 65,504, so export it as bf16 or fp32."
            if value.dtype == torch.float16
            else "Check the weights that the run started from, or go on from an earlier checkpoint."
        )
        raise RunError(f"Nothing is exported to {folder}, because {stock_name(name)} is not finite. {way_out}")


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
