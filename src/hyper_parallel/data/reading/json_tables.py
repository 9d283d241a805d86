"""A file whose one JSON object holds all the records, as pandas and web services write them."""

import itertools
from collections.abc import Iterator
from typing import Any

from hyper_parallel.data.reading.records import Bookmark, IsHeader, Piece, Record
from hyper_parallel.errors import DataError


def unwrapped(pieces: Iterator[Piece], name: str, start: Bookmark, is_header: IsHeader) -> Iterator[Piece]:
    """Of a file that is read from its first byte. A place inside its one object counts records in `line`."""
    seen, records = [], list[Record]()
    while len(records) < 2 and (piece := next(pieces, None)):
        seen.append(piece)
        records += itertools.islice(piece.records, 2)
    found = _table_in(records[0].fields, is_header) if len(records) == 1 else None
    if found is None:
        yield from itertools.chain(seen, pieces)
        return
    table, left_out = found
    notes = [f"{name}: {', '.join(map(repr, left_out)):.200} left out, beside the records."] if left_out else []
    for number, each in itertools.islice(enumerate(table, start=1), start.line - 1, None):
        where = f"{name}, record {number}"
        if not isinstance(each, dict):
            raise DataError(f'{where}: a record is an object such as {{"text": ...}}, not {each!r:.60}.')
        record = Record(each, where, folder=records[0].folder)
        yield Piece([record], len(str(each)), Bookmark(0, number + 1), notes=(*notes,) if number == 1 else ())


def _table_in(whole: dict[str, Any], is_header: IsHeader) -> tuple[list[Any], list[str]] | None:
    """Its records and its keys that are not part of them, unless it is a record itself."""
    values, is_record = list(whole.values()), is_header(list(whole))
    if _all(values, dict):
        if not is_record and is_header(list(values[0])):  # {"0": {"text": "a"}}
            return values, []
        if all(index.isdigit() for column in values for index in column):  # {"text": {"0": "a"}}
            indices = dict.fromkeys(itertools.chain(*values))
            return [{key: column.get(index) for key, column in whole.items()} for index in indices], []
    columns = [key for key, column in whole.items() if column and not _all(column, dict)]  # not a chat's messages
    is_one_record = is_header([key for key, column in whole.items() if _all(column, int | float)])  # {"input_ids": [1]}
    if _all(values, list) and len(set(map(len, values))) == 1 and is_header(columns) and not is_one_record:
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)], []  # {"text": ["a"]}
    if not is_record and _all(whole.get("data"), dict) and "role" not in whole["data"][0]:
        return whole["data"], [key for key in whole if key != "data"]
    return None


def _all(items: Any, kind: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)
