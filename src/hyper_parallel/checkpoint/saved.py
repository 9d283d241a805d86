"""Reading a checkpoint: any region of any stock tensor, whichever boxes it was saved in."""

import hashlib
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPES, MappedFile
from hyper_parallel.checkpoint.manifest import Manifest, Section, box_key, file_name, new_checksum
from hyper_parallel.core.communication.agreement import gather_json, on_first_rank
from hyper_parallel.core.dtensor.layout import Region
from hyper_parallel.errors import DamagedCheckpointError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Only the manifest is checked here. `open_checkpoint` checks the files too."""
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._file = cache(lambda name: MappedFile(folder / name))

    def tensors(self, section: Section) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(stored.shape, DTYPES[stored.dtype], partial(self._read, section, name))
            for name, stored in self.manifest.tensors.get(section, {}).items()
        }

    def damage_in(self, name: str) -> str | None:
        path, expected = self.folder / name, self.manifest.files[name]
        try:
            if (size := path.stat().st_size) != expected.bytes:
                return f"{path} has {size:,} bytes, but {expected.bytes:,} were written."
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, new_checksum)
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}."
        return None if checksum.hexdigest() == expected.xxh128 else f"{path} does not match its checksum."

    def _read(self, section: Section, name: str, region: Region) -> Tensor:
        stored = self.manifest.tensors[section][name]
        values = torch.empty([part.stop - part.start for part in region], dtype=DTYPES[stored.dtype], device="cpu")
        corner = [part.start for part in region]
        for box in self.manifest.tilings[stored.tiling]:
            overlap = [
                slice(max(part.start, start), min(part.stop, start + size))
                for part, start, size in zip(region, box.start, box.size, strict=True)
            ]
            if all(part.start < part.stop for part in overlap):
                in_file = self._file(file_name(section, box.rank))[box_key(name, box.start)]
                values[_seen_from(corner, overlap)] = in_file[_seen_from(box.start, overlap)]
        return values


def open_checkpoint(folder: Path, group: ProcessGroup | None = None, only_model: bool = False) -> Checkpoint:
    """A checkpoint whose files match their checksums. The ranks of `group` share the reading, and all raise alike."""
    on_first_rank(lambda: Manifest.read(folder).step, group)
    checkpoint = Checkpoint(folder)
    names = sorted(checkpoint.manifest.files)
    if only_model:
        names = [name for name in names if not name.startswith(("optimizer-", "random-"))]
    own = names if group is None else names[group.rank() :: group.size()]
    found = gather_json(list(filter(None, map(checkpoint.damage_in, own))), group)
    if damage := sorted(each for of_rank in found for each in of_rank):
        others = f" {len(damage) - 1} more of its files are damaged." if damage[1:] else ""
        raise DamagedCheckpointError(damage[0] + others)
    return checkpoint


def _seen_from(corner: Iterable[int], region: Iterable[slice]) -> Region:
    return tuple(slice(part.start - start, part.stop - start) for part, start in zip(region, corner, strict=True))
