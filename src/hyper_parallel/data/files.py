"""Opening a local data file, whatever its compression, encoding and format."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from hyper_parallel.data.formats import Record, read_json, read_table, read_text
from hyper_parallel.errors import DataError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
DATA_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet", *_TEXT_SUFFIXES)

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEAD_BYTES = 4096
_PARQUET_BATCH_RECORDS = 256


def format_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `A.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, passage_characters: int) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            head = stream.read(_HEAD_BYTES)
            stream.seek(0)
            if head.startswith(b"PAR1") or format_suffix(path) == ".parquet":
                yield from _read_parquet(pyarrow.parquet.ParquetFile(stream), path)
                return
            encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            # A wrong byte becomes a lone surrogate, which is refused later, where its record is known.
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
                yield from _read_by_format(text, head.decode(encoding, errors="ignore"), path, passage_characters)
    except (OSError, EOFError, UnicodeError, zlib.error, pyarrow.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _read_by_format(text: io.TextIOWrapper, head: str, path: Path, passage_characters: int) -> Iterator[Record]:
    suffix = format_suffix(path)
    if "\0" in head:
        raise DataError(f"{path} is not UTF-8 text, Parquet or gzip. Unpack it, or save it as UTF-8.")
    if suffix in _JSON_SUFFIXES or _STARTS_AS_JSON.match(head):
        return read_json(text, str(path))
    if suffix in _DELIMITERS:
        return read_table(text, str(path), _DELIMITERS[suffix])
    if suffix in _TEXT_SUFFIXES:
        return read_text(text, str(path), passage_characters)
    raise DataError(
        f"Cannot tell the format of {path}. End its name in one of {', '.join(DATA_SUFFIXES)}, "
        "or leave it out with a glob such as 'folder/*.jsonl'."
    )


def _read_parquet(file: pyarrow.parquet.ParquetFile, path: Path) -> Iterator[Record]:
    records = (fields for batch in file.iter_batches(_PARQUET_BATCH_RECORDS) for fields in batch.to_pylist())
    for number, fields in enumerate(records, start=1):
        yield Record(fields, f"{path}, record {number}")
