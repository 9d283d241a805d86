"""Telling a local file's format, by its content first and its name second.

`datasets` is not used for these, because it infers types: it reads the text "2024-01-01" as a date, "007" as 7.0 and
"NA" as null.
"""

import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow

from hyper_parallel.data.reading.arrow import read_parquet
from hyper_parallel.data.reading.json_text import read_json_lines, read_json_objects
from hyper_parallel.data.reading.plain_text import read_text
from hyper_parallel.data.reading.records import Piece, Place
from hyper_parallel.data.reading.streams import COMPRESSION_SUFFIXES, Encoding, TextReader, unpacked, with_lf
from hyper_parallel.data.reading.tables import find_header, first_line_as_header, is_plainly_a_table, read_table
from hyper_parallel.errors import DataError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
DATA_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet", *_TEXT_SUFFIXES)

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_STARTS_AS_JSON_LINES = re.compile(r"\s*\{[^\n]*(\}[ \t,]*\n|\Z)")
_HEAD_BYTES = 1 << 16
_NOT_DATA = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV in UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text in UTF-8",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


class ReadingHints(NamedTuple):
    is_header: Callable[[Sequence[str]], bool]
    """Whether these cells are the column names of records."""
    passage_characters: int


def format_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `A.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def file_identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    # Copying and unpacking can keep a file's mtime, but never its ctime.
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_file(path: Path, start: Place, hints: ReadingHints) -> Iterator[Piece]:
    try:
        with unpacked(path) as stream:
            head = stream.read(_HEAD_BYTES)
            if head.startswith(b"PAR1"):
                yield from read_parquet(stream, str(path), start)
                return
        for magic, what in _NOT_DATA.items():
            if head.startswith(magic):
                raise DataError(f"{path} is {what}.")
        encoding = Encoding.of(head)
        head_text = with_lf(head[encoding.bom_bytes :].decode(encoding.name, errors="replace"))
        read = _reader_for(path, head_text, start == Place(), hints)
        start = start._replace(offset=max(start.offset, encoding.bom_bytes))
        with unpacked(path, start.offset) as stream:
            yield from read(TextReader(stream, str(path), encoding.name, start))
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _reader_for(
    path: Path, head: str, is_at_start: bool, hints: ReadingHints
) -> Callable[[TextReader], Iterator[Piece]]:
    suffix = format_suffix(path)
    if "\0" in head:
        line = head.count("\n", 0, head.index("\0")) + 1
        raise DataError(f"{path}, line {line}: a NUL byte, so this is not text. Unpack the file, or save it as UTF-8.")
    if not _STARTS_AS_JSON.match(head):
        delimiter = _DELIMITERS.get(suffix, ",")
        header = find_header(head, delimiter, hints.is_header)
        if suffix in _TEXT_SUFFIXES and not (header and is_plainly_a_table(head, header)):
            return lambda text: read_text(text, hints.passage_characters, is_at_start)
        if suffix in _DELIMITERS or (header and not head.lstrip().startswith(("{", "["))):
            return lambda text: read_table(text, header or first_line_as_header(head, delimiter))
        if suffix == ".parquet":
            raise DataError(f"{path} is not a Parquet file: it starts with {head[:40]!r}. Was its download cut short?")
        if suffix not in _JSON_SUFFIXES:
            raise DataError(
                f"Cannot tell the format of {path}. End its name in one of {', '.join(DATA_SUFFIXES)}, "
                "or leave it out with a glob such as 'folder/*.jsonl'."
            )
    if _STARTS_AS_JSON_LINES.match(head):
        return read_json_lines
    return lambda text: read_json_objects(text, is_inside_array=not is_at_start and head.lstrip().startswith("["))
