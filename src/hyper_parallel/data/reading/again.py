"""Reading one record again, in any order, for an image that it embeds."""

import bisect
import itertools
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from hyper_parallel.data.reading.arrow import fields_of, records_in_a_piece
from hyper_parallel.data.reading.files import file_identity
from hyper_parallel.data.reading.json_text import read_json_objects
from hyper_parallel.data.reading.records import PIECE_SIZE, Bookmark, Origin
from hyper_parallel.data.reading.streams import TextReader, is_compressed, unpacked
from hyper_parallel.errors import DataError

LARGEST_READ_WHOLE = 32 << 20
"""A Parquet row group cannot be entered in its middle, so one with more bytes is unpacked once, to the disk."""

Unpack = Callable[[Any, Callable[[Path], None]], Path]
"""Gives the file that has some identity. The first to ask for it writes it, with the function."""


class Rereader:
    def __init__(self, unpack: Unpack) -> None:
        self._unpack = unpack
        self._tables: dict[str, Any] = {}

    def add(self, sources: Iterable[Any]) -> None:
        """Data sets are not found by a path."""
        self._tables |= {source.address: source.table for source in sources if hasattr(source, "address")}

    def fields(self, origin: Origin) -> dict[str, Any]:
        """Empty if the file has no such record any more."""
        if origin.kind == "dataset":
            return fields_of(self._tables[origin.name][origin.offset : origin.offset + 1])
        try:
            return self._of_json(origin) if origin.kind == "json" else self._of_parquet(origin)
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
            raise DataError(f"Cannot read {origin.name}: {error}") from error

    def _of_json(self, origin: Origin) -> dict[str, Any]:
        path = Path(origin.name)
        if is_compressed(path):
            path = self._unpack(file_identity(path), lambda into: _decompress(Path(origin.name), into))
        with path.open("rb") as file:
            head = file.read(4)
            file.seek(origin.offset)
            pieces = read_json_objects(TextReader(file, origin.name, head, Bookmark(origin.offset)), False)
            piece = next(itertools.islice(pieces, origin.skipped, None), None)
            return next(iter(piece.records)).fields if piece else {}

    def _of_parquet(self, origin: Origin) -> dict[str, Any]:
        identity = file_identity(Path(origin.name))
        metadata, firsts = _outline(identity)
        if (group := bisect.bisect_right(firsts, origin.offset) - 1) == metadata.num_row_groups:
            return {}
        if metadata.row_group(group).total_byte_size <= LARGEST_READ_WHOLE:
            return fields_of(_row_group(identity, group).slice(origin.offset - firsts[group]))
        path = self._unpack([identity, group], lambda into: _write_row_group(origin.name, group, into))
        with pyarrow.memory_map(os.fspath(path)) as mapped:
            file = pyarrow.ipc.open_file(mapped)
            number, index = divmod(origin.offset - firsts[group], file.get_batch(0).num_rows)
            return fields_of(file.get_batch(number).slice(index))


@lru_cache(maxsize=1024)
def _outline(identity: tuple[Any, ...]) -> tuple[Any, list[int]]:
    """A Parquet file's footer, and the first record of each row group."""
    metadata = pyarrow.parquet.read_metadata(identity[0])
    sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return metadata, list(itertools.accumulate(sizes, initial=0))


@lru_cache(maxsize=8)
def _row_group(identity: tuple[Any, ...], group: int) -> Any:
    with pyarrow.parquet.ParquetFile(identity[0], metadata=_outline(identity)[0], pre_buffer=False) as file:
        return file.read_row_group(group, use_threads=False)


def _write_row_group(name: str, group: int, into: Path) -> None:
    """As an Arrow file with batches of one size."""
    with pyarrow.parquet.ParquetFile(name, pre_buffer=False, buffer_size=PIECE_SIZE) as file:
        sizes = file.metadata.row_group(group)
        batches = file.iter_batches(records_in_a_piece(sizes.num_rows, sizes.total_byte_size), [group], None, False)
        with pyarrow.ipc.new_file(os.fspath(into), file.schema_arrow) as writer:
            for batch in batches:
                writer.write_batch(batch)


def _decompress(path: Path, into: Path) -> None:
    with unpacked(path) as stream, into.open("wb") as file:
        shutil.copyfileobj(stream, file)
