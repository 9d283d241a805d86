"""The checkpoint format, as docs/checkpoints.md describes it.

Every later version must open what this one writes. A field may be added with a default; any other change needs a new
`FORMAT_VERSION`, and a reader for the old one.
"""

import json
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, Self

import xxhash
from pydantic import BaseModel, ValidationError, field_validator

from hyper_parallel.disk import sync
from hyper_parallel.errors import CheckpointError, DamagedCheckpointError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
CONFIG_FOLDER = "config"
_CHECKSUM_NAME = "manifest.xxh128"

Section = Literal["weights", "optimizer", "random"]
new_checksum = xxhash.xxh3_128


class StoredBox(NamedTuple):
    """A block of a stock tensor, and the rank whose file holds it."""

    rank: int
    start: tuple[int, ...]
    size: tuple[int, ...]


class TensorType(BaseModel):
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""


class StoredTensor(TensorType):
    tiling: int
    """Its boxes, as an index into `Manifest.tilings`."""


class StoredFile(BaseModel):
    bytes: int
    xxh128: str


class Rounding(BaseModel):
    """Weights of the base that were quantised as they loaded."""

    format: str
    dtype: str
    """What they were cast to before."""
    names: list[str]


class ModelRecord(BaseModel):
    """What an export needs beside the tensors and the files in `CONFIG_FOLDER`."""

    keys: dict[str, TensorType]
    """The tensors of the model's Hugging Face files."""
    export_dtype: str | None
    lora: dict[str, Any] | None
    base: str | None
    """The model that has what the checkpoint leaves out: frozen weights, towers, and tensors that are not built."""
    base_fingerprint: str | None
    new_tokens: tuple[int, int] | None = None
    """The range of the ids that the run added. The base's tables have grown to its end."""
    rounding: Rounding | None = None
    untied: list[str] = []
    """The weights that the config ties, but for which the base has values of their own."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    state: dict[str, Any]
    """Whatever else the training loop needs to go on."""
    model: ModelRecord
    files: dict[str, StoredFile]
    tensors: dict[Section, dict[str, StoredTensor]]
    tilings: list[tuple[StoredBox, ...]]
    """Each covers a shape once. Tensors that are cut alike share one, which keeps this short for many ranks."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, StoredFile]) -> dict[str, StoredFile]:
        if any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, files)):
            raise ValueError("a file is outside the checkpoint")
        return files

    def write(self, folder: Path) -> None:
        text = self.model_dump_json().encode() + b"\n"
        for name, content in ((MANIFEST_NAME, text), (_CHECKSUM_NAME, _checksum_line(text))):
            (folder / name).write_bytes(content)
            sync(folder / name)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST_NAME
        try:
            text = path.read_bytes()
            if (folder / _CHECKSUM_NAME).read_bytes() != _checksum_line(text):
                raise DamagedCheckpointError(f"{path} does not match its checksum.")
            if (version := json.loads(text)["format_version"]) != FORMAT_VERSION:
                raise CheckpointError(
                    f"{folder} has checkpoint format {version}, and this version of hyper-parallel reads up to "
                    f"{FORMAT_VERSION}. To open it, upgrade to the version that wrote it."
                )
            return cls.model_validate_json(text)
        except OSError as error:
            raise DamagedCheckpointError(f"{error.filename} cannot be read: {error.strerror}.") from None
        except (json.JSONDecodeError, ValidationError, KeyError):
            raise DamagedCheckpointError(f"{path} is not a checkpoint's manifest.") from None


def file_name(section: Section, rank: int) -> str:
    return f"{section}-{rank:05}.safetensors"


def box_key(name: str, start: tuple[int, ...]) -> str:
    return f"{name}@{','.join(map(str, start))}"


def _checksum_line(manifest: bytes) -> bytes:
    return f"{new_checksum(manifest).hexdigest()}  {MANIFEST_NAME}\n".encode()
