"""JSON Lines and JSON arrays."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.data.reading.records import (
    MAX_DEPTH,
    MAX_RECORD_CHARACTERS,
    PIECE_SIZE,
    Bookmark,
    Origin,
    Piece,
    Record,
    WrittenFloat,
    check_depth,
    too_deep,
    too_large,
)
from hyper_parallel.data.reading.streams import TextReader
from hyper_parallel.errors import DataError

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")
_ADVICE = {
    "`": "Delete the lines with ```.",
    "/#": "JSON has no comments.",
    "'“”‘’": 'JSON takes only straight double quotes (").',  # noqa: RUF001
    "]}": "Look for a comma after the last item.",
    "TFN": "JSON has true, false and null, where Python has True, False and None.",
    "\n\t": "Close the text's quotes, or write its line breaks and tabs as \\n and \\t.",
}


def read_json_lines(text: TextReader) -> Iterator[Piece]:
    start = text.place
    while block := text.lines(PIECE_SIZE):
        yield Piece(_Lines(block, text.name, start), len(block), text.place)
        start = text.place


def read_json_objects(text: TextReader, is_inside_array: bool) -> Iterator[Piece]:
    """Objects that may span or share lines, so that only parsing finds their ends."""
    for fields, where, raw in _scan("", text.read_ahead, text.name, text.place.line, int(is_inside_array)):
        record = Record(fields, where, folder=text.folder, origin=Origin("json", text.name, text.place.offset))
        text.advance(raw)
        yield Piece([record], len(raw), text.place)


@dataclass(frozen=True)
class _Lines:
    block: str
    name: str
    start: Bookmark

    def __iter__(self) -> Iterator[Record]:
        folder, found = str(Path(self.name).parent), _scan(self.block, lambda _: "", self.name, self.start.line, 0)
        for skipped, (fields, where, _) in enumerate(found):
            yield Record(fields, where, True, True, folder, Origin("json", self.name, self.start.offset, skipped))


def _scan(
    buffer: str, read_more: Callable[[int], str], name: str, line: int, open_arrays: int
) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each record's fields, its line, and the text from the end of the one before to its own."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_float=WrittenFloat)
    last_end = position = 0
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, position)[0]  # type: ignore[index]  # it also matches nothing
        position += len(gap)
        line += gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        where = f"{name}, line {line}"
        try:
            fields, end = decoder.raw_decode(buffer, position)
            if buffer.count("[", position, end) + buffer.count("{", position, end) > MAX_DEPTH:
                check_depth(fields)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, and only a string is long: other errors are not cured by reading on.
            is_near_end = error.msg.startswith("Unterminated") or len(buffer) - error.pos < 32
            if is_near_end and "\n" not in buffer[error.pos :]:
                if len(buffer) - last_end > MAX_RECORD_CHARACTERS:
                    raise too_large(where) from None
                if more := read_more(max(PIECE_SIZE, len(buffer) - last_end)):
                    buffer, position, last_end = buffer[last_end:] + more, position - last_end, 0
                    continue
            if position == len(buffer):
                break
            near = buffer[max(position, error.pos - 30) : error.pos + 30]
            culprit = buffer[error.pos : error.pos + 1] or "?"
            advice = next((f" {advice}" for signs, advice in _ADVICE.items() if culprit in signs), "")
            raise DataError(f"{where}: this record is not valid JSON ({error.msg}: {near!r}).{advice}") from None
        except RecursionError:
            raise DataError(f"{where}: {too_deep()}") from None
        except ValueError as error:
            raise DataError(f"{where}: {error}") from None
        if end - position > MAX_RECORD_CHARACTERS:
            raise too_large(where)
        if not isinstance(fields, dict):
            raise DataError(f'{where}: a record is an object such as {{"text": ...}}, not {fields!r:.60}.')
        yield fields, where, buffer[last_end:end]
        line += buffer.count("\n", position, end)
        last_end = position = end
    if open_arrays:
        raise DataError(f"{where}: the file's square brackets do not match. Was it cut short?")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} appears twice. Keep one.")
    return fields
