"""The tensors of a whole model's files: from the model, or else from its source."""

from collections.abc import Callable, Container, Iterator
from pathlib import Path

import torch
from torch import Tensor

from hyper_parallel.checkpoint.huggingface.config import save_config
from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.safetensors_files import write_model_files
from hyper_parallel.checkpoint.huggingface.source import KeyGroup, WeightSource
from hyper_parallel.models.transformers_private import must_stay_fp32

Fetch = Callable[[str, torch.dtype], Tensor]
"""The whole of the model's tensor of that name."""


class ModelFiles:
    """By default they have the source's keys and types, and so its codes, as long as no quantised weight has changed.

    Args:
        held: The stock names of the tensors that are fetched from the model.
    """

    def __init__(self, source: WeightSource, held: Container[str], dtype: torch.dtype | None = None) -> None:
        self._source, self._held, self._dtype = source, held, dtype
        changed = (name for name in source.stored_as_codes if name in held or name in source.rounded)
        self.keeps_codes = bool(source.encoded) and dtype is None and not any(changed)
        likes = source.stock.state_dict()
        self.shapes = dict(self._stored(lambda name, to: likes[name].to("meta", to), LazyTensor.on_meta, likes))
        """By key."""

    @property
    def is_dequantised(self) -> bool:
        was_quantised = getattr(self._source.stored_config, "quantization_config", None)
        return bool(self._source.rounded or (was_quantised and not self.keeps_codes))

    def fetches(self) -> Iterator[tuple[str, torch.dtype]]:
        """What `write` fetches, in its order."""
        groups = (group for group in self._source.groups if not self._is_copied(group))
        return ((name, self._dtype_of(group)) for group in groups for name in group.names if name in self._held)

    def write(self, folder: Path, fetch: Fetch, file_bytes: int | None = None) -> None:
        """With the config."""
        values = (value for _, value in self._stored(fetch, LazyTensor.whole, self._held))
        write_model_files(folder, self.shapes, values, file_bytes)
        save_config(self._source, self._dtype, folder, self.keeps_codes)

    def _stored(
        self, fetch: Fetch, read: Callable[[LazyTensor], Tensor], held: Container[str]
    ) -> Iterator[tuple[str, Tensor]]:
        source = self._source
        for group in source.groups:
            if self._is_copied(group):
                yield from ((key, read(each)) for own in group.keys for key, each in source.encoded[own].items())
                continue
            to = self._dtype_of(group)
            values = {
                name: fetch(name, to) if name in held else read(source.tensors[name]).to(to) for name in group.names
            }
            yield from source.to_stored(group, values).items()
        for own, tensor in source.unused.items():
            if self.keeps_codes and own in source.encoded:
                yield from ((key, read(each)) for key, each in source.encoded[own].items())
            else:
                yield own, read(tensor).to(self._dtype_of(KeyGroup((own,), tensor.dtype, own)))

    def _is_copied(self, group: KeyGroup) -> bool:
        return self.keeps_codes and group.names[0] in self._source.stored_as_codes

    def _dtype_of(self, group: KeyGroup) -> torch.dtype:
        stays = group.dtype == torch.float32 and must_stay_fp32(self._source.stock, group.names[0])
        return self._dtype if self._dtype and group.dtype.is_floating_point and not stays else group.dtype
