"""Reading one record again, in any order, for an image that it embeds."""

import bisect
import itertools
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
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
            path = original = Path(origin.name)
            if is_compressed(original):
                path = self._unpack(file_identity(original), lambda into: _decompress(original, into))
            return self._of_json(path, origin) if origin.kind == "json" else self._of_parquet(path, origin)
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
            raise DataError(f"Cannot read {origin.name} again, for an image that it holds: {error}") from error

    def _of_json(self, path: Path, origin: Origin) -> dict[str, Any]:
        with path.open("rb") as file, suppress(DataError):
            head = file.read(4)
            file.seek(origin.offset)
            pieces = read_json_objects(TextReader(file, origin.name, head, Bookmark(origin.offset)), False)
            for piece in itertools.islice(pieces, origin.skipped, None):
                return next(iter(piece.records)).fields
        return {}

    def _of_parquet(self, path: Path, origin: Origin) -> dict[str, Any]:
        identity = file_identity(path)
        metadata, firsts = _outline(identity)
        if (group := bisect.bisect_right(firsts, origin.offset) - 1) == metadata.num_row_groups:
            return {}
        if metadata.row_group(group).total_byte_size <= LARGEST_READ_WHOLE:
            return fields_of(_row_group(identity, group).slice(origin.offset - firsts[group]))
        copy = self._unpack([identity, group], lambda into: _write_row_group(path, group, into))
        with pyarrow.memory_map(os.fspath(copy)) as mapped:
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


def _write_row_group(path: Path, group: int, into: Path) -> None:
    """As an Arrow file with batches of one size. Such a file has only one dictionary for a column, so it gets none."""
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=PIECE_SIZE) as file:
        sizes, schema = file.metadata.row_group(group), pyarrow.schema(map(_without_dictionary, file.schema_arrow))
        size = records_in_a_piece(sizes.num_rows, sizes.total_byte_size)
        with pyarrow.ipc.new_file(os.fspath(into), schema) as writer:
            for batch in file.iter_batches(size, [group], use_threads=False):
                writer.write_batch(batch.cast(schema))


def _without_dictionary(field: Any) -> Any:
    return field.with_type(field.type.value_type) if pyarrow.types.is_dictionary(field.type) else field


def _decompress(path: Path, into: Path) -> None:
    with unpacked(path) as stream, into.open("wb") as file:
        shutil.copyfileobj(stream, file)
