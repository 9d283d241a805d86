"""Readers for JSON, CSV and plain text, which hold one record at a time and know its line.

`datasets` is not used for these, because it infers types: it reads the text "2024-01-01" as a date, "007" as 7.0 and
"NA" as null.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from hyper_parallel.errors import DataError

_BLOCK_CHARACTERS = 1 << 20
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str
    """For messages, such as `chats.jsonl, line 6`."""
    starts_text: bool = True
    ends_text: bool = True
    """The passages of a long text file continue each other: only the first starts it, and only the last ends it."""


def read_json(stream: TextIO, name: str) -> Iterator[Record]:
    """Objects that follow each other, as in JSON Lines, or that stand in an array."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    buffer, position, line, open_arrays = "", 0, 1, 0
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, position)[0]  # type: ignore[index]  # it also matches nothing
        position += len(gap)
        line += gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        try:
            fields, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so only an error in the buffer's last line can be cured by reading on.
            if "\n" not in buffer[error.pos :] and (
                more := stream.read(max(_BLOCK_CHARACTERS, len(buffer) - position))
            ):
                buffer, position = buffer[position:] + more, 0
                continue
            if position == len(buffer):
                break
            near = buffer[max(position, error.pos - 30) : error.pos + 30]
            raise DataError(f"{name}, line {line}: this record is not valid JSON ({error.msg}: {near!r}).") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{name}, line {line}: {error}.") from None
        if not isinstance(fields, dict):
            raise DataError(f'{name}, line {line}: a record is an object such as {{"text": ...}}, not {fields!r:.60}.')
        yield Record(fields, f"{name}, line {line}")
        line += buffer.count("\n", position, end)
        position = end
    if open_arrays:
        raise DataError(f"{name}, line {line}: the file's square brackets do not match. Was it cut short?")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return fields


def read_table(stream: TextIO, name: str, usual_delimiter: str) -> Iterator[Record]:
    """Rows under a header line. Every cell stays text."""
    start = next(((number, text) for number, text in enumerate(stream, start=1) if text.strip()), None)
    if start is None:
        return
    header_line, header_text = start
    delimiter = max((usual_delimiter, ",", "\t", ";", "|"), key=header_text.count)
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of over 128 KiB
    is_spaced = f"{delimiter} " in header_text  # otherwise a cell's first space is part of its text
    lines = itertools.chain([header_text], stream)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = header_line
    try:
        header = next(reader)
        if repeated := [column for column in header if column and header.count(column) > 1]:
            raise DataError(f"{name}, line {line}: the column {repeated[0]!r} appears twice.")
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) != len(header):
                    raise DataError(
                        f"{name}, line {line}: {len(cells)} cells, but the header in line {header_line} has "
                        f"{len(header)}. The header must come first, and a cell that holds {delimiter!r} needs quotes."
                    )
                yield Record(dict(zip(header, cells, strict=True)), f"{name}, line {line}")
            line = header_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f'{name}, line {line}: {error}. Put a cell that holds " in quotes, and double each " inside it.'
        ) from None


def read_text(stream: TextIO, name: str, passage_characters: int) -> Iterator[Record]:
    """One text, in passages that end at a blank line, or failing that at twice `passage_characters`."""
    lines: list[str] = []
    size, first_line, is_first = 0, 1, True
    while line := stream.readline(passage_characters):
        starts_paragraph = bool(lines) and lines[-1].isspace()
        if size >= passage_characters * (1 if starts_paragraph else 2) and not line.isspace():
            passage = "".join(lines)
            yield Record({"text": passage}, f"{name}, from line {first_line}", is_first, ends_text=False)
            lines, size, first_line, is_first = [], 0, first_line + passage.count("\n"), False
        lines.append(line)
        size += len(line)
    if lines:
        yield Record({"text": "".join(lines)}, f"{name}, from line {first_line}", is_first)
