"""The cache's files, each with a checksum for every block, so that a changed bit is never trained on."""

import json
import mmap
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.disk import flush
from hyper_parallel.errors import DataError

BLOCK_BYTES = 4096  # a page, so that checking a row reads no more of the file than the row does
_MOST_BYTES_CHECKED_AT_ONCE = 256 << 20


class Mapped:
    """A small file is checked now. Of a large one, `check` each part before using it."""

    def __init__(self, path: Path, dtype: type, length: int) -> None:
        size = length * np.dtype(dtype).itemsize
        self._path, self._is_checked = path, False
        is_small = size <= _MOST_BYTES_CHECKED_AT_ONCE
        self.array: Any = np.frombuffer(_map(path, size, is_small), dtype)
        self._sums = np.frombuffer(_map(_sums_of(path), 4 * -(-size // BLOCK_BYTES), is_small), np.uint32)
        if is_small:
            self.check(0, length)
            self._is_checked = True

    def check(self, start: int, end: int) -> None:
        items = BLOCK_BYTES // self.array.itemsize
        for block in () if self._is_checked else range(start // items, -(-end // items)):
            if zlib.crc32(self.array[block * items : (block + 1) * items]) != self._sums[block]:
                raise damaged(self._path)


def seal(path: Path, skipped: int = 0) -> int:
    """Write a finished file's checksums. It returns that of all its bytes after the first few `skipped`."""
    whole = 0
    with path.open("rb") as file, _sums_of(path).open("wb") as sums:
        while block := file.read(BLOCK_BYTES):
            sums.write(np.uint32(zlib.crc32(block)).tobytes())
            whole, skipped = zlib.crc32(block[skipped:], whole), 0
        flush([sums])
    return whole


def read_summary(path: Path) -> Any:
    summary = Mapped(path, np.uint8, path.stat().st_size if path.is_file() else 0)
    summary.check(0, len(summary.array))
    return json.loads(summary.array.tobytes())


def write_summary(path: Path, summary: Any) -> None:
    with path.open("w") as file:
        json.dump(summary, file)
        flush([file])
    seal(path)


def damaged(path: Path) -> DataError:
    return DataError(f"{path} in the token cache is damaged. Delete {path.parent}, and it will be built again.")


def _sums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")


def _map(path: Path, size: int, is_read_whole: bool) -> Any:
    if not path.is_file() or path.stat().st_size != size:
        raise damaged(path)
    if not size:
        return b""
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if not is_read_whole:
        content.madvise(mmap.MADV_RANDOM)  # or each shuffled row would read megabytes around it
    return content
