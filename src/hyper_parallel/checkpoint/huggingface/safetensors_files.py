"""Reading slices of a model's files, and writing safetensors files one tensor at a time."""

import glob
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.core.dtensor.layout import Region
from hyper_parallel.errors import ModelError
from hyper_parallel.models.building.hub import model_folder, read_json_object, refuse_if_only_uncached

MAX_FILE_BYTES = 5 * 10**9
_STANDARD_NAMES = [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME]

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def open_stored_tensors(model_path: str) -> dict[str, LazyTensor]:
    """The tensors of a model in a folder or on the Hub, by key. Only the files' headers are read."""
    tensors: dict[str, LazyTensor] = {}
    for path in weight_files(model_path):
        if path.endswith(".bin"):
            tensors |= _open_pickled(path)
            continue
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    stored = file.get_slice(key)
                    if stored.get_dtype() not in DTYPES:
                        raise ModelError(
                            f"{path} stores {key} as {stored.get_dtype()}, which cannot be trained. "
                            "Use its bf16 release."
                        )
                    tensors[key] = LazyTensor(stored.get_shape(), DTYPES[stored.get_dtype()], partial(_read, path, key))
        except SafetensorError as error:
            raise ModelError(f"{path} is damaged or incomplete ({error}). Download or copy it again.") from None
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error}.") from None
    return tensors


def write_model_files(
    folder: Path, shapes: Mapping[str, Tensor], values: Iterator[Tensor], file_bytes: int | None = None
) -> None:
    """Write `values` under the keys of `shapes`, in their order, as `from_pretrained` expects to find them."""
    files: list[dict[str, Tensor]] = []
    room = 0
    for key, like in shapes.items():
        if not files or like.nbytes > room:
            files.append({})
            room = file_bytes or MAX_FILE_BYTES
        files[-1][key] = like
        room -= like.nbytes
    if len(files) == 1:
        write_file(folder / SAFE_WEIGHTS_NAME, files[0], values)
        return
    file_of: dict[str, str] = {}
    for number, content in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        write_file(folder / name, content, values)
        file_of |= dict.fromkeys(content, name)
    index = {"metadata": {"total_size": sum(like.nbytes for like in shapes.values())}, "weight_map": file_of}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")


def write_file(path: Path, shapes: Mapping[str, Tensor], values: Iterator[Tensor]) -> None:
    """The library's own writer needs all of a file's tensors in memory at once."""
    header, starts = lay_out(shapes)
    with path.open("wb") as file:
        file.write(header)
        for key, like in shapes.items():
            file.seek(len(header) + starts[key])
            file.write(bytes_of(next(values).to("cpu", like.dtype).reshape(like.shape)))


def lay_out(shapes: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where after it each tensor starts, in the order of the file."""
    starts, end = {}, 0
    for key in sorted(shapes, key=lambda key: -shapes[key].itemsize):  # widest first keeps each aligned
        starts[key], end = end, end + shapes[key].nbytes
    entries = {
        key: {
            "dtype": DTYPE_NAMES[like.dtype],
            "shape": list(like.shape),
            "data_offsets": [starts[key], starts[key] + like.nbytes],
        }
        for key, like in shapes.items()
    }
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, starts


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


class MappedFile:
    """For many reads from one file: its header is parsed once, and only the tensors in use are mapped."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._path, self._header_bytes = path, file.tell()

    def __getitem__(self, key: str) -> Tensor:
        entry = self._entries[key]
        start, end = entry["data_offsets"]
        mapped = np.memmap(self._path, np.uint8, "c", self._header_bytes + start, end - start)
        return torch.from_numpy(mapped).view(DTYPES[entry["dtype"]]).view(entry["shape"])


def _open_pickled(path: str) -> dict[str, LazyTensor]:
    try:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} is damaged, or holds more than tensors, and to read that would run its code. "
            "Use a copy of the model in safetensors."
        ) from None
    except Exception as error:  # torch raises many kinds
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ModelError(f"{path} is damaged or incomplete ({reason}). Download or copy it again.") from None
    if not isinstance(found, dict) or not all(isinstance(each, Tensor) for each in found.values()):
        raise ModelError(f"{path} is not a model's state dict. Save the model with save_pretrained.")
    return {key: LazyTensor.of(each.detach()) for key, each in found.items()}


def _read(path: str, key: str, region: Region) -> Tensor:
    # Opened anew each time, so that the pages already read do not stay mapped.
    with safe_open(path, "pt") as file:
        return file.get_slice(key)[region] if region else file.get_tensor(key)


def weight_files(model_path: str) -> list[str]:
    """Those of a model on the Hub are downloaded, unless the cache has them."""
    config = model_folder(model_path) / CONFIG_NAME
    named = config.is_file() and read_json_object(config).get("transformers_weights")
    choices = [_checked_name(named, config)] if named else _STANDARD_NAMES
    index = next(filter(None, (find_model_file(model_path, name) for name in choices)), None)
    if index is None:
        refuse_if_only_uncached(model_path, choices[0])
        raise ModelError(
            f"model.path={model_path} has no {choices[0]}. Convert other formats with from_pretrained "
            "and save_pretrained, or set model.init=random to train from scratch."
        )
    if not index.endswith(".json"):
        return [index]
    weight_map = read_json_object(Path(index)).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ModelError(f"{index} is damaged or incomplete: it has no weight_map. Download or copy it again.")
    names = {_checked_name(name, index, key) for key, name in weight_map.items()}
    files = {name: find_model_file(model_path, name) for name in sorted(names)}
    if missing := sorted(name for name, path in files.items() if path is None):
        refuse_if_only_uncached(model_path, missing[0])
        raise ModelError(f"model.path={model_path} lacks {', '.join(missing)}. Download or copy it again.")
    return sorted(filter(None, files.values()))


def _checked_name(name: object, listed_in: Path | str, key: str = "transformers_weights") -> str:
    """By its text, as transformers checks it: the files of the Hub's cache are links to elsewhere."""
    if not name or not isinstance(name, str):
        raise ModelError(f"{listed_in} is damaged: {key} has {json.dumps(name)} for its file. Download it again.")
    if Path(name).anchor or ".." in Path(name).parts:
        raise ModelError(f"{listed_in} names {name}, which is outside the model's folder. Move the file in.")
    return name


def find_model_file(model_path: str, name: str) -> str | None:
    """`None` if the model has no such file. A download that fails is an error."""
    path = model_folder(model_path, glob.escape(name)) / name
    return str(path) if model_path and path.is_file() else None
