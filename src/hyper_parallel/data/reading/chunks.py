"""A source in chunks of even size: the unit of work, and of resuming."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyper_parallel.data.reading.files import ReadingHints
from hyper_parallel.data.reading.records import Bookmark, Piece
from hyper_parallel.data.reading.sources import OpenSource

CHUNK_SIZE = 1 << 19


class Cursor(NamedTuple):
    """A place in a source."""

    part: int = 0
    """How many of its files or shards have been read to their end."""
    offset: int = 0
    line: int = 1


class Chunk(NamedTuple):
    pieces: list[Piece]
    end: Cursor | None
    """Where the next chunk starts. None for the last."""


def read_chunks(
    source: OpenSource, hints: ReadingHints, start: Cursor, order: Sequence[int] | None = None
) -> Iterator[Chunk]:
    """At least one chunk. Starting at a chunk's end gives the same chunks as reading on. `order` is of the parts."""
    pieces: list[Piece] = []
    size, end = 0, start
    for part in range(start.part, source.parts):
        place = Bookmark(start.offset, start.line) if part == start.part else Bookmark()
        for piece in source.read(part if order is None else order[part], place, hints):
            if size >= CHUNK_SIZE:
                yield Chunk(pieces, end)
                pieces, size = [], 0
            pieces.append(piece)
            size, end = size + piece.size, Cursor(part, *piece.end)
    yield Chunk(pieces, None)
