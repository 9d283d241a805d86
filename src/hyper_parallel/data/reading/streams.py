"""A file's bytes and text, whatever its compression and encoding."""

import bz2
import gzip
import io
import json
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow

from hyper_parallel.data.reading.records import MAX_RECORD_CHARACTERS, Bookmark, too_large

COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 1 << 16
"""A file's format is told from its start."""

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: pyarrow.CompressedInputStream(file, "zstd"),
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_SKIPPED_AT_ONCE = 1 << 20


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.peek().startswith(tuple(_UNPACKERS))


@contextmanager
def unpacked(path: Path, offset: int = 0) -> Iterator[Any]:
    """The bytes from `offset` on. A compressed file has to be unpacked up to there."""
    with path.open("rb") as file:
        unpack = next((each for magic, each in _UNPACKERS.items() if file.peek().startswith(magic)), None)
        if unpack is None:
            file.seek(offset)
            yield file
            return
        with unpack(file) as stream:
            while offset and (skipped := stream.read(min(offset, _SKIPPED_AT_ONCE))):
                offset -= len(skipped)
            yield stream


class _Behind(io.BufferedIOBase):
    """A stream behind its file's BOM, which a decoder needs even where it starts in the middle."""

    def __init__(self, bom: bytes, stream: Any) -> None:
        self._bom, self._stream = bom, stream

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        bom, self._bom = self._bom, b""
        return bom or self._stream.read(size)


class TextReader:
    """Text with LF line ends, and the place in the file that it has been read up to."""

    def __init__(self, stream: Any, name: str, head: bytes, start: Bookmark) -> None:
        """`stream` stands at `start`, and `head` has the file's first bytes."""
        self.name, self.encoding = name, json.detect_encoding(head)
        self.folder = str(Path(name).parent)
        self.head = with_lf(head.decode(self.encoding, errors="replace"))
        self._bom = head[: len("".encode(self.encoding))]
        self.place = start if start.offset else Bookmark(len(self._bom))
        # A wrong byte becomes a lone surrogate, which is refused later, where its record is known.
        self._codec = self.encoding, "surrogateescape"
        whole = _Behind(self._bom, stream) if start.offset else stream
        self._text = io.TextIOWrapper(whole, *self._codec, newline="")  # type: ignore[type-var]

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.place.line}"

    def lines(self, characters: int) -> str:
        return self.advance(self.lines_ahead(characters))

    def part_of_line(self, characters: int) -> str:
        part = self._text.readline(characters)
        while len(part) % characters == 0 and part.endswith("\r") and (more := self._text.readline(characters)):
            part += more  # a CRLF must not be cut in two
        return self.advance(part)

    def read_ahead(self, characters: int) -> str:
        """Raw text that `place` does not count until it is given to `advance`."""
        return self._text.read(characters)

    def lines_ahead(self, characters: int) -> str:
        """The same in whole lines, with more than this many characters unless the file ends."""
        start, rest = self._text.read(characters), self._text.readline(MAX_RECORD_CHARACTERS + 1)
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{self.name}, line {self.place.line + start.count(chr(10))}")
        return start + rest

    def advance(self, raw: str) -> str:
        text, size = with_lf(raw), len(raw.encode(*self._codec)) - len(self._bom)
        self.place = Bookmark(self.place.offset + size, self.place.line + text.count("\n"))
        return text


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
