"""A file that is one text."""

from collections.abc import Iterator

from hyper_parallel.data.reading.records import MAX_RECORD_CHARACTERS, Piece, Record
from hyper_parallel.data.reading.streams import TextReader
from hyper_parallel.errors import DataError

_MOST_BLANK_CHARACTERS = 1 << 20


def read_text(
    text: TextReader, passage_characters: int, is_at_start: bool, notes: tuple[str, ...] = ()
) -> Iterator[Piece]:
    """Passages that end at a blank line, or failing that at twice `passage_characters`.

    Blank lines at the start and the end of the file are left out.
    """
    passage_characters = min(passage_characters, MAX_RECORD_CHARACTERS // 4)
    lines: list[str] = []
    size, start, end = 0, text.place, text.place
    while True:
        line = text.part_of_line(passage_characters)
        is_full = bool(lines) and size >= passage_characters * (1 if lines[-1].isspace() else 2)
        if lines and (not line or (is_full and not line.isspace())):
            passage = "".join(lines)
            if is_at_start:
                passage = passage[passage.rfind("\n", 0, len(passage) - len(passage.lstrip())) + 1 :]
            if not line:
                passage = passage[: passage.find("\n", len(passage.rstrip())) + 1 or None]
            where = f"{text.name}, from line {start.line}"
            yield Piece([Record({"text": passage}, where, is_at_start, ends_text=not line)], size, end, notes=notes)
            lines, size, start, is_at_start, notes = [], 0, end, False, ()
        if not line:
            return
        if "\0" in line:
            raise DataError(f"{text.where}: a NUL byte, as when UTF-16 is appended to a file. Save all of it as UTF-8.")
        lines.append(line)
        size, end = size + len(line), text.place
        if size > 3 * passage_characters + _MOST_BLANK_CHARACTERS:
            raise DataError(f"{text.where}: over {_MOST_BLANK_CHARACTERS:,} characters of blank lines. Delete them.")
