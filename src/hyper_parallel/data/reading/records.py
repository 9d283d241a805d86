"""What every reader gives."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hyper_parallel.errors import DataError

MAX_RECORD_CHARACTERS = 32 << 20
MAX_RECORD_FIELDS = 4096
MAX_DEPTH = 100
PIECE_SIZE = 1 << 18
"""About how many characters or bytes a reader takes at once, where it need not parse them to find a record's end."""

IsHeader = Callable[[Sequence[str]], bool]
"""Whether these are the names of a record's fields."""


class WrittenFloat(float):
    """As a text, JSON's 3.10 is not 3.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class Origin(NamedTuple):
    """Where a record can be read again, for the images that it embeds."""

    kind: Literal["json", "parquet", "dataset"]
    name: str
    """A file's path, or a data set's `address`."""
    offset: int
    """As a `Bookmark`'s."""
    skipped: int = 0
    """The records between `offset` and this one."""


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str
    """For messages, such as `chats.jsonl, line 6`."""
    starts_text: bool = True
    ends_text: bool = True
    """The passages of a long text file continue each other: only the first starts it, and only the last ends it."""
    folder: str = ""
    """Where its relative paths start."""
    origin: Origin | None = None


class Bookmark(NamedTuple):
    """A place between two records of one file or shard."""

    offset: int = 0
    """Bytes into the unpacked file, or records into an Arrow table."""
    line: int = 1


class Piece(NamedTuple):
    records: Iterable[Record]
    """They pickle, and where the format allows it they are parsed only when iterated, which a worker does."""
    size: int
    end: Bookmark
    title_lines: int = 0
    notes: tuple[str, ...] = ()
    """Whole sentences for the user."""


def too_large(where: str) -> DataError:
    return DataError(
        f"{where}: this record has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit. Look for a "
        "quote that is not closed, or split the record. If it holds a whole table, save that as JSON Lines."
    )


def too_deep() -> DataError:
    return DataError(f"this record is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it.")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise too_deep()
