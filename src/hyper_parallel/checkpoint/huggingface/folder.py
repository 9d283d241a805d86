"""A folder that stock transformers or peft loads, written one tensor at a time from wherever the tensors are."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS_NAME
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME

from hyper_parallel.checkpoint.huggingface.config import save_config
from hyper_parallel.checkpoint.huggingface.safetensors_files import write_file, write_model_files
from hyper_parallel.checkpoint.huggingface.source import KeyGroup, WeightSource
from hyper_parallel.disk import published
from hyper_parallel.errors import RunError
from hyper_parallel.models.building.lora import save_adapter_config, stock_name

Fetch = Callable[[str, torch.dtype], Tensor]
"""The whole of the model's tensor of that name."""

_BASE_FOLDER = "base"
BASE_CONFIG_FOLDER = "base_config"
"""Beside an adapter whose base was trained with another config than its files have."""


class HubFolder:
    """The stock weights, or an adapter. An adapter comes with its base if that was drawn at random."""

    def __init__(
        self,
        source: WeightSource,
        tensors: Mapping[str, Tensor],
        adapter_keys: Mapping[str, str],
        dtype: torch.dtype | None,
    ) -> None:
        """`tensors` has the whole model's names, shapes and types. `adapter_keys` is empty for a plain model."""
        self._source, self._dtype, self._adapter_keys = source, dtype, adapter_keys
        self._names = {stock_name(name): name for name in tensors if ".modules_to_save." not in name}
        self._weights = {} if adapter_keys and source.tensors else stored_shapes(source, dtype)
        self._adapter = {key: _on_meta(tensors[name], dtype) for key, name in adapter_keys.items()}

    @property
    def nbytes(self) -> int:
        return sum(like.nbytes for like in (*self._weights.values(), *self._adapter.values()))

    def fetches(self) -> Iterator[tuple[str, torch.dtype]]:
        """What `write` fetches, in its order."""
        if self._weights:
            yield from ((self._names[name], dtype) for name, dtype in fetches_of(self._source, self._dtype))
        yield from self._adapter_fetches()

    def write(self, folder: Path, model: nn.Module, fetch: Fetch, files: Mapping[str, bytes]) -> None:
        """`folder` appears whole or not at all. `files` are the tokenizer and the like, by their paths in it."""
        buffers = {name for name, _ in self._source.stock.named_buffers(remove_duplicate=False)}

        def fetch_finite(name: str, dtype: torch.dtype) -> Tensor:
            value = fetch(name, dtype)
            if stock_name(name) not in buffers:  # a mask or a bound may be infinite by design
                _check_finite(name, value, folder)
            return value

        try:
            with published(folder) as draft:
                if self._weights:
                    into = draft / _BASE_FOLDER if self._adapter else draft
                    _write_files(into, {n: c for n, c in files.items() if not n.startswith(f"{BASE_CONFIG_FOLDER}/")})
                    write_weights(into, self._source, self._dtype, lambda name, to: fetch_finite(self._names[name], to))
                    save_config(self._source, self._dtype or self._source.dtype, into)
                if self._adapter:
                    # With a config, transformers would look for a whole model here.
                    _write_files(draft, {name: content for name, content in files.items() if name != CONFIG_NAME})
                    values = (fetch_finite(*each) for each in self._adapter_fetches())
                    write_file(draft / ADAPTER_WEIGHTS_NAME, self._adapter, values)
                    save_adapter_config(model, draft, base=folder / _BASE_FOLDER if self._weights else None)
        except OSError as error:
            raise RunError(f"The model could not be written to {folder}: {error}.") from None

    def _adapter_fetches(self) -> Iterator[tuple[str, torch.dtype]]:
        return ((name, self._adapter[key].dtype) for key, name in self._adapter_keys.items())


def fetches_of(source: WeightSource, dtype: torch.dtype | None) -> Iterator[tuple[str, torch.dtype]]:
    """What `write_weights` fetches, in its order."""
    return ((name, _stored_dtype(group, dtype)) for group in source.groups for name in group.names)


def write_weights(
    folder: Path, source: WeightSource, dtype: torch.dtype | None, fetch: Fetch, file_bytes: int | None = None
) -> None:
    values = (value for _, value in _stored(source, dtype, fetch))
    write_model_files(folder, stored_shapes(source, dtype), values, file_bytes)


def stored_shapes(source: WeightSource, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """The keys of the model's files, with their shapes and types."""
    tensors = source.stock.state_dict()
    return dict(_stored(source, dtype, lambda name, dtype: _on_meta(tensors[name], dtype)))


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


def _stored(source: WeightSource, dtype: torch.dtype | None, fetch: Fetch) -> Iterator[tuple[str, Tensor]]:
    for group in source.groups:
        fetched = {name: fetch(name, _stored_dtype(group, dtype)) for name in group.names}
        yield from source.to_stored(group, fetched).items()


def _stored_dtype(group: KeyGroup, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and group.dtype.is_floating_point else group.dtype


def _on_meta(like: Tensor, dtype: torch.dtype | None) -> Tensor:
    return torch.empty(like.shape, dtype=dtype or like.dtype, device="meta")
