"""CSV and TSV. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hyper_parallel.data.reading.records import MAX_RECORD_CHARACTERS, Piece, Record, too_large
from hyper_parallel.data.reading.streams import TextReader
from hyper_parallel.errors import DataError

_DELIMITERS = (",", "\t", ";", "|")
_MOST_TITLE_LINES = 20


class Header(NamedTuple):
    text: str
    line: int
    delimiter: str

    @property
    def columns(self) -> list[str]:
        return self.cells(self.text)

    def cells(self, line: str) -> list[str]:
        return next(self.parse([line], strict=False), [])

    def parse(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        is_spaced = f"{self.delimiter} " in self.text  # otherwise a cell's first space is part of its text
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=is_spaced, strict=strict)


def find_header(head: str, usual_delimiter: str, is_header: Callable[[Sequence[str]], bool]) -> Header | None:
    """The first line of `head` that names a record's fields, unless it looks like a row of a table above it."""
    above: list[str] = []
    for number, line in enumerate(head.split("\n")[: _MOST_TITLE_LINES + 1], start=1):
        for delimiter in sorted((usual_delimiter, *_DELIMITERS), key=lambda each: -line.count(each)):
            header = Header(line, number, delimiter)
            width = max(2, _filled(header.columns))
            if is_header(header.columns) and all(_filled(header.cells(title)) < width for title in above):
                return header
        above = [*above, line] if line.strip(" " + "".join(_DELIMITERS)) else []
    return None


def first_line_as_header(head: str, usual_delimiter: str) -> Header:
    number, line = next(((n, line) for n, line in enumerate(head.split("\n"), start=1) if line.strip()), (1, ""))
    return Header(line, number, max((usual_delimiter, *_DELIMITERS), key=line.count))


def is_plainly_a_table(head: str, header: Header) -> bool:
    """Whether a file that is named as prose is a table from its first line on."""
    rows = [row for row in header.parse(io.StringIO(head), strict=False) if _filled(row)]
    whole_rows = rows[:-1] if len(rows) > 2 else rows  # `head` may end inside the last
    is_even = {len(row) for row in whole_rows} == {len(header.columns)} != {1}
    return header.delimiter != "|" and len(rows) > 1 and rows[0] == header.columns and is_even


def read_table(text: TextReader, header: Header) -> Iterator[Piece]:
    columns = header.columns
    if repeated := [column for column in columns if column.strip() and columns.count(column) > 1]:
        raise DataError(f"{text.name}, line {header.line}: the column {repeated[0]!r} appears twice.")
    if text.place.line <= header.line:
        *titles, _ = (text.line() for _ in range(header.line))
        yield Piece([], 0, text.place, title_lines=sum(_filled(header.cells(title)) > 0 for title in titles))
    start = text.place
    try:
        for cells in header.parse(iter(text.line, "")):
            where = f"{text.name}, line {start.line}"
            is_header_again = len(columns) > 1 and [cell.lstrip("\ufeff") for cell in cells] == columns
            if _filled(cells) and not is_header_again:  # joined files repeat it
                if _filled(cells[len(columns) :]) or _filled(columns[len(cells) :]):
                    raise DataError(
                        f"{where}: {len(cells)} cells in {header.delimiter.join(cells)!r:.80}, but the header in line "
                        f"{header.line} has {len(columns)}. A cell that holds {header.delimiter!r} needs quotes."
                    )
                fields = dict(itertools.zip_longest(columns, cells[: len(columns)]))
                yield Piece([Record(fields, where)], text.place.offset - start.offset, text.place)
            start = text.place
    except csv.Error as error:
        where = f"{text.name}, line {start.line}"
        if "field limit" in str(error):
            raise too_large(where) from None
        raise DataError(f'{where}: {error}. Put a cell that holds " in quotes, and double each " inside it.') from None


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
