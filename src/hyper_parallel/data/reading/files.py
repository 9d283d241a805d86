"""Telling a local file's format, by its content first and its name second.

`datasets` is not used for these, because it infers types: it reads the text "2024-01-01" as a date, "007" as 7.0 and
"NA" as null.
"""

import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow

from hyper_parallel.data.reading.arrow import read_parquet
from hyper_parallel.data.reading.json_tables import unwrapped
from hyper_parallel.data.reading.json_text import read_json_lines, read_json_objects
from hyper_parallel.data.reading.plain_text import read_text
from hyper_parallel.data.reading.records import Bookmark, IsHeader, Piece
from hyper_parallel.data.reading.streams import COMPRESSION_SUFFIXES, HEAD_BYTES, TextReader, unpacked
from hyper_parallel.data.reading.tables import Header, named_header, no_header, possible_headers, read_table
from hyper_parallel.errors import DataError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
DATA_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet", *_TEXT_SUFFIXES)

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_STARTS_AS_JSON_LINES = re.compile(r"\s*\{[^\n]*(\}[ \t,]*\n|\Z)")
_NOT_DATA = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV in UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text in UTF-8",
    b"{\\rtf": "rich text, as TextEdit and WordPad save it. Save it as plain text",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


class ReadingHints(NamedTuple):
    is_header: IsHeader
    wanted: str
    """The fields that `is_header` looks for, in words."""
    passage_characters: int


def format_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `A.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def file_identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    # Copying and unpacking can keep a file's mtime, but never its ctime.
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_file(path: Path, start: Bookmark, hints: ReadingHints) -> Iterator[Piece]:
    try:
        with unpacked(path) as stream:
            head = stream.read(HEAD_BYTES)
            if head.startswith(b"PAR1"):
                yield from read_parquet(stream, str(path), start)
                return
        for magic, what in _NOT_DATA.items():
            if head.startswith(magic):
                raise DataError(f"{path} is {what}.")
        with unpacked(path, start.offset) as stream:
            yield from _read(TextReader(stream, str(path), head, start), format_suffix(path), start, hints)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _read(text: TextReader, suffix: str, start: Bookmark, hints: ReadingHints) -> Iterator[Piece]:
    path, head = text.name, text.head
    if "\0" in head:
        line = head.count("\n", 0, head.index("\0")) + 1
        raise DataError(f"{path}, line {line}: a NUL byte, so this is not text. Unpack the file, or save it as UTF-8.")
    if not _STARTS_AS_JSON.match(head):
        headers = possible_headers(head, _DELIMITERS.get(suffix, "\t" if suffix == ".txt" else ","))
        header = named_header(headers, hints.is_header)
        if suffix in _TEXT_SUFFIXES and not (header and _is_table_named_as_text(header, suffix, hints)):
            notes = _notes_on_table_in_text(text, headers, hints) if suffix == ".txt" and not start.offset else ()
            return read_text(text, hints.passage_characters, not start.offset, notes)
        if header and (suffix in _DELIMITERS or not head.lstrip().startswith(("{", "["))):
            return read_table(text, header)
        if suffix in _DELIMITERS:
            return no_header(text, hints.wanted)
        if suffix == ".parquet":
            raise DataError(f"{path} is not a Parquet file: it starts with {head[:40]!r}. Was its download cut short?")
        if suffix not in _JSON_SUFFIXES:
            raise DataError(
                f"Cannot tell the format of {path}. End its name in one of {', '.join(DATA_SUFFIXES)}, "
                "or leave it out with a glob such as 'folder/*.jsonl'."
            )
    is_array = head.lstrip().startswith("[")
    is_lines = _STARTS_AS_JSON_LINES.match(head)
    pieces = read_json_lines(text) if is_lines else read_json_objects(text, is_array and start.offset > 0)
    return pieces if is_array or start.offset else unwrapped(pieces, path, start, hints.is_header)


def _is_table_named_as_text(header: Header, suffix: str, hints: ReadingHints) -> bool:
    """Spreadsheets save tables as `.txt`. In the others, a header may be part of an example."""
    is_saved_so = suffix == ".txt" and header.has_several_columns and not header.is_spaced
    return not hints.is_header(["text"]) or (header.delimiter != "|" and (is_saved_so or header.starts_even_records))


def _notes_on_table_in_text(text: TextReader, headers: list[Header], hints: ReadingHints) -> tuple[str, ...]:
    """Text is full of commas, but not of tabs. UTF-16 with tabs is what Excel saves as "Unicode Text"."""
    for header in headers:
        is_named, has_tabs = hints.is_header(header.columns), header.delimiter == "\t"
        may_be_prose = not (has_tabs or is_named) and (header.is_spaced or len(header.below) < len(header.above))
        if (is_named and not header.above and has_tabs) or (header.starts_even_records and not may_be_prose):
            break
    else:
        return ()
    way = (
        " and delete any lines above the header" * bool(header.above) if is_named else " and give the source `columns`"
    )
    message = (
        f"{text.name}, line {header.last_line} starts what looks like a table, of {str(header.columns)[1:-1]:.200}, in "
        f"a file that is named as one text. For records, end its name in {'.tsv' if has_tabs else '.csv'}{way}. "
        "For one text, end its name in .text."
    )
    if has_tabs and ((is_named and header.has_several_columns) or text.encoding.startswith("utf-16")):
        raise DataError(message)
    return (message,)
