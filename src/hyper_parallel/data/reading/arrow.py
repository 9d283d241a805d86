"""Parquet files, and other Arrow tables."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from hyper_parallel.data.reading.records import PIECE_SIZE, Bookmark, Origin, Piece, Record
from hyper_parallel.errors import DataError

_MOST_RECORDS = 1024


def read_parquet(stream: Any, name: str, start: Bookmark) -> Iterator[Piece]:
    # These keep a row group of several GiB from being read at once.
    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=PIECE_SIZE)
    first, folder, origin = 0, str(Path(name).parent), Origin("parquet", name, 0)
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if first + group.num_rows > start.offset and group.num_rows:
            size = records_in_a_piece(group.num_rows, group.total_byte_size)
            tables = file.iter_batches(size, [number], use_threads=False)
            yield from read_tables(tables, name, first, start, folder, origin)
        first += group.num_rows


def records_in_a_piece(records: int, total_bytes: int) -> int:
    return min(_MOST_RECORDS, 1 + PIECE_SIZE * records // max(1, total_bytes))


def read_tables(
    tables: Iterable[Any], name: str, first: int, start: Bookmark, folder: str = "", origin: Origin | None = None
) -> Iterator[Piece]:
    """The records from `start` on, of `tables` that begin with the record whose index is `first`."""
    for table in tables:
        end = first + table.num_rows
        if end > start.offset:
            # A copy, because a slice would pickle all that it was cut from.
            own = table.take(list(range(max(0, start.offset - first), table.num_rows)))
            yield Piece(_TableRecords(own, name, end - own.num_rows, folder, origin), own.nbytes, Bookmark(end))
        first = end


def fields_of(table: Any) -> dict[str, Any]:
    """Those of its first record."""
    return next(iter(_TableRecords(table.slice(0, 1), "an image's record", 0, "", None))).fields


@dataclass(frozen=True)
class _TableRecords:
    table: Any
    name: str
    first: int
    folder: str
    origin: Origin | None

    def __iter__(self) -> Iterator[Record]:
        cleaners = {field.name: _cleaner(field.type) for field in self.table.schema}
        try:
            for number, fields in enumerate(self.table.to_pylist(), start=self.first + 1):
                cleaned = {key: None if value is None else cleaners[key](value) for key, value in fields.items()}
                origin = self.origin and Origin(self.origin.kind, self.origin.name, number - 1)
                yield Record(cleaned, f"{self.name}, record {number}", True, True, self.folder, origin)
        except (ValueError, OverflowError, pyarrow.ArrowException) as error:
            records = f"{self.first + 1} to {self.first + self.table.num_rows}"
            raise DataError(f"Cannot read {self.name}, records {records}: {error}") from error


def _cleaner(kind: Any) -> Callable[[Any], Any]:
    """What turns a value of this type back into what was saved.

    Arrow gives a struct every key that any record has, as null. Nulls inside JSON were written by someone, and stay.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pyarrow.types.is_struct(kind):
        cleaners = {field.name: _cleaner(field.type) for field in kind}
        return lambda struct: {key: cleaners[key](value) for key, value in struct.items() if value is not None}
    if pyarrow.types.is_map(kind):
        clean = _cleaner(kind.item_type)
        return lambda pairs: {key: None if value is None else clean(value) for key, value in pairs}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        clean = _cleaner(kind.value_type)
        if clean is not _unchanged:
            return lambda items: [None if item is None else clean(item) for item in items]
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value
