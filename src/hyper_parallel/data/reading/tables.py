"""CSV and TSV. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hyper_parallel.data.reading.records import MAX_RECORD_CHARACTERS, PIECE_SIZE, IsHeader, Piece, Record, too_large
from hyper_parallel.data.reading.streams import HEAD_BYTES, TextReader, with_lf
from hyper_parallel.errors import DataError

_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 20
_BETWEEN_CELLS = re.compile(r"\S(\t ?|[,;])[^\s,;]")
_RULE = re.compile(r"[-|:\s]*---[-|:\s]*")  # under a Markdown table's header
_SPREADSHEET_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#ERROR!"}


class Header(NamedTuple):
    """A line that may be a table's header."""

    columns: list[str]
    above: list[str]
    below: list[str]
    """The next lines, as far as the file's head goes."""
    last_line: int
    delimiter: str
    is_spaced: bool
    """Whether a space follows its delimiters. Otherwise a cell's first space is part of its text."""

    def parse(self, lines: Iterable[str], strict: bool = False) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=strict)

    @property
    def has_several_columns(self) -> bool:
        return _filled(self.columns) > 1

    @property
    def starts_even_records(self) -> bool:
        widths = [len(cells) for cells in itertools.islice(self.parse(self.below), 100) if _filled(cells)]
        return self.has_several_columns and widths.count(len(self.columns)) >= max(1, 0.75 * len(widths))

    @property
    def follows_a_record(self) -> bool:
        """A title's comma has a space after it."""
        near = itertools.takewhile(_has_words, reversed(self.above))
        records = self.parse(line for line in near if self.is_spaced or f"{self.delimiter} " not in line)
        return any(_filled(cells) >= max(2, _filled(self.columns)) for cells in records)


def possible_headers(head: str, usual_delimiter: str) -> list[Header]:
    """The first lines, and the next few that have cells, with each delimiter: its most frequent first."""
    lines, headers = io.StringIO(head).readlines(), []
    found = (each for each in enumerate(lines) if each[0] <= _MOST_TITLE_LINES or _BETWEEN_CELLS.search(each[1]))
    for index, line in itertools.islice(found, _MOST_TITLE_LINES + 6):
        for delimiter, _ in Counter({each: line.count(each) for each in usual_delimiter + _DELIMITERS}).most_common():
            header = Header([], lines[:index], [], 0, delimiter, f"{delimiter} " in line)
            columns = next(records := header.parse(lines[index:]))
            end = index + records.line_num  # a column's name may hold line breaks
            headers.append(header._replace(columns=columns, below=lines[end:], last_line=end))
    return headers


def named_header(headers: Sequence[Header], is_header: IsHeader) -> Header | None:
    """The first that names a record's fields. One name, such as `text`, may also be a title or a cell of a record."""
    named = [
        each
        for each in headers
        if len(each.above) <= _MOST_TITLE_LINES and is_header(each.columns)
        if not (each.follows_a_record and any(is_header([name]) for name in each.columns))
    ]
    wide = (each for each in named if each.has_several_columns and not each.is_spaced)
    return next((each for each in wide if sum(map(_has_words, each.above)) <= 1), named[0] if named else None)


def no_header(text: TextReader, wanted: str) -> Iterator[Piece]:
    """Nothing for an empty file. Which other line was meant as the header cannot be known."""
    if not (lines := [line for line in text.head.split("\n") if _has_words(line)]):
        return iter(())
    if "\N{REPLACEMENT CHARACTER}" in "".join(lines[:3]):
        raise DataError(f"{text.name} is not UTF-8 text, so its header cannot be read. Save the file as UTF-8.")
    raise DataError(
        f"{text.name} has no header that names {wanted}. It starts with "
        f"{', '.join(f'{line!r:.100}' for line in lines[:3])}. To rename columns, give the source as {{path: ..., "
        f"columns: {{text: body}}}}. Delete a title that looks like a record, or has more than {_MOST_TITLE_LINES} "
        f"lines or {HEAD_BYTES:,} bytes with the header."
    )


def read_table(text: TextReader, header: Header) -> Iterator[Piece]:
    columns, header_line, folded = header.columns, len(header.above) + 1, _folded(header.columns)
    names = [column if column.strip() else f"column {number}" for number, column in enumerate(columns, start=1)]
    if text.place.line <= header.last_line:
        for _ in range(header.last_line):
            text.lines(0)
        if text.place.offset > HEAD_BYTES:
            raise DataError(f"{text.name}: the header ends past the limit of {HEAD_BYTES:,} bytes. Use fewer columns.")
        yield Piece([], 0, text.place, title_lines=sum(map(_has_words, header.above)))
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise DataError(f"{text.name}, line {header_line}: the column {repeated[0]!r} appears twice.")
    is_quote_noted = is_error_noted = False
    for cells, raw in _records(text, header):
        start, where, lines = text.place, text.where, text.advance(raw)
        if not _filled(cells) or (start.line == header.last_line + 1 and _RULE.fullmatch(lines)):
            continue
        if len(columns) > 1 and sorted(again := _folded(cells)) == sorted(folded):  # joined files repeat the header
            if again != folded:
                raise DataError(f"{where}: the header comes again with its columns in another order. Split the file.")
            continue
        if _filled(cells[len(columns) :]) or _filled(columns[len(cells) :]):
            raise DataError(
                f"{where}: {len(cells)} cells in {lines.strip(chr(10))[:80]!r}, but the header in line {header_line} "
                f"has {len(columns)}. Put a cell that holds {header.delimiter!r} or a line break in quotes, and delete "
                "lines that are not records."
            )
        notes: tuple[str, ...] = ()
        if not is_quote_noted and (is_quote_noted := _may_be_several_records(header, lines)):
            notes = (
                f'{where}: a quote (") opens a cell that takes in the next lines, though they look like records. If '
                'they are, put the cell in quotes and double the " inside it, here and further down.',
            )
        if not is_error_noted and (is_error_noted := not _SPREADSHEET_ERRORS.isdisjoint(cells)):
            notes += (
                f"{where}: a cell is {min(_SPREADSHEET_ERRORS & {*cells})}, as when a spreadsheet takes text for a "
                "formula. If so, format the column as text and enter the cell again, here and further down.",
            )
        fields = dict(itertools.zip_longest(names, cells[: len(columns)]))
        record = Record(fields, where, folder=text.folder)
        yield Piece([record], text.place.offset - start.offset, text.place, notes=notes)


def _records(text: TextReader, header: Header) -> Iterator[tuple[list[str], str]]:
    """Each record, and its raw text. Only parsing finds its end, so one that is cut is parsed again with more."""
    buffer = ""
    while True:
        more = text.lines_ahead(max(PIECE_SIZE, len(buffer)))
        buffer, start = buffer + more, 0
        try:
            for cells in header.parse(lines := io.StringIO(buffer, newline=""), strict=True):
                if lines.tell() - start > MAX_RECORD_CHARACTERS:
                    raise too_large(text.where)
                yield list(map(with_lf, cells)), buffer[start : lines.tell()]
                start = lines.tell()
        except csv.Error as error:
            if lines.tell() - start > MAX_RECORD_CHARACTERS:
                raise too_large(text.where) from None
            if not more or "end of data" not in str(error):
                raise DataError(
                    f'{text.where}: a quote (") is not closed at the end of its cell ({error}). '
                    'Put a cell that holds " in quotes, and double each " inside it.'
                ) from None
        if not more:
            return
        buffer = buffer[start:]


def _may_be_several_records(header: Header, lines: str) -> bool:
    """A stray quote at a cell's start makes one cell of all up to the next stray quote."""
    first, *rest = lines.rstrip("\n").split("\n")
    if not rest or first.count(header.delimiter) < len(header.columns) - 1:
        return False
    delimiter = re.escape(header.delimiter) + ("" if header.is_spaced or header.delimiter == "\t" else "(?! )")
    return any(len(re.split(delimiter, line.lstrip("\t"))) >= _filled(header.columns) for line in rest)


def _folded(cells: Sequence[str]) -> list[str]:
    return [cell.strip(' "\ufeff').lower() for cell in cells]


def _has_words(line: str) -> bool:
    return bool(line.strip(f' "\n{_DELIMITERS}'))


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))
