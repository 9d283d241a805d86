"""Reading the values of a record, with a message for each that is not of its kind."""

import json
import math
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from hyper_parallel.config.data import RecordField
from hyper_parallel.data.reading.records import (
    MAX_RECORD_CHARACTERS,
    MAX_RECORD_FIELDS,
    WrittenFloat,
    check_depth,
    too_deep,
)
from hyper_parallel.errors import DataError

NUMBER, UNREAD, IGNORED = "number", "unread ", "ignored "
"""Events: a number stood for text; and, before its name, a field had no effect, or was passed over on request."""
INNER = "messages."
"""In `data.ignore_fields`, before a field of a message, or of one of its parts or calls."""

# As OpenAI, Axolotl, ms-swift, LlamaFactory and others spell "train on this". torchtune's `masked` says the opposite.
_TRAINING_MARKS = (
    "weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable",
    "masked",
)  # fmt: skip
_RECORD_FIELDS = frozenset(get_args(RecordField))
_TRUE, _FALSE = (1, "yes"), (0, "no", "falsch", "faux", "falso")  # spreadsheets translate FALSE
_BAD = (-1, "bad", "rejected", "undesirable", "incorrect", "wrong")
_PYTHON_OBJECTS = re.compile(r"\s*\[\s*\{'")
_EMPTY: tuple[Any, ...] = ("", [], {}, "[]")

Marks = Literal["never", "beside a column", "always"]


class Reading(NamedTuple):
    """Of one record."""

    ignored: Container[str]
    """The names in `data.ignore_fields`."""
    events: set[str]
    """What to count about the record."""
    keeps_all: bool = False
    """Whether to give the rows of the first release, which kept marked records and empty answers."""
    for_objective: dict[str, Any] = {}  # noqa: RUF012
    """Its keys are the objective's fields, whose values reading fills in."""
    marks: Marks = "never"
    """When `<image>` asks for an image in a record that has none. It is `always` in a run with images."""


class Fields:
    """The fields of a record, a message or a part of one, by lower-case name. It knows which were never taken.

    Null counts as absent, and so does NaN, which is what pandas has for an empty cell.
    """

    def __init__(self, raw: Mapping[str, Any], reading: Reading, owner: str = "") -> None:
        if len(raw) > MAX_RECORD_FIELDS:
            raise DataError(
                f"this record has {len(raw):,} fields, and the limit is {MAX_RECORD_FIELDS:,}. Remove some."
            )
        self.reading, self._owner, self._path = reading, owner, INNER if owner else ""
        self.renamed: Container[str] = ()
        self._values: dict[str, Any] = {}
        self._untaken: dict[str, str] = {}  # to their spellings
        for spelling, value in raw.items():
            name = spelling.strip().lower()
            if self._path + name in reading.ignored:
                reading.events.add(IGNORED + self._path + name)
            elif is_absent(value):
                continue
            elif name != spelling and not is_absent(raw.get(name)):  # an exact name wins
                self.leave(spelling)
            elif name in self._values and name:
                raise DataError(f"{self._untaken[name]!r} and {spelling!r} differ only in case or spaces. Rename one.")
            else:
                self._values[name], self._untaken[name] = value, spelling

    def rename(self, columns: Mapping[str, tuple[str, Any]]) -> None:
        """`columns` has, for some fields, the column that holds them and its value."""
        self.renamed = self.renamed or columns
        for column, _ in columns.values():
            self._untaken.pop(name := column.strip().lower(), None)
            if name not in _RECORD_FIELDS:  # so an answer may come from a column such as `label`
                self._values.pop(name, None)
        for field, (column, value) in columns.items():
            name = field.lower()
            if name in self._untaken:
                self.leave(self._untaken.pop(name))
            self._values.pop(name, None)
            if not is_absent(value):
                self._values[name], self._untaken[name] = value, column

    def take_for_objective(self) -> None:
        """They then mean only what the objective makes of them, even a `weight` or a `label`."""
        wanted = self.reading.for_objective
        wanted.update({name: self.take(name.lower()) for name in wanted})
        for name in {name.lower() for name in wanted} - _RECORD_FIELDS:
            self._values.pop(name, None)

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def filled(self, names: Iterable[str]) -> str | None:
        """The first of these that holds something."""
        return next((name for name in names if name in self._values and self._values[name] not in _EMPTY), None)

    def take(self, *names: str) -> Any:
        """The value under the first of these names for the same thing. Another that differs from it is not read."""
        given = [name for name in names if name in self._values]
        if not given:
            return None
        value = self._values[self.filled(given) or given[0]]
        for name in given:
            spelling, other = self._untaken.pop(name, None), self._values[name]
            if spelling and other is not value and other != value and other not in _EMPTY:
                self.leave(spelling)
        return value

    def is_taken(self, name: str) -> bool:
        return name not in self._untaken

    def remove(self, *names: str) -> Any:
        """Like `take`, and they then mean nothing else."""
        value = self.take(*names)
        for name in names:
            self._values.pop(name, None)
        return value

    def take_text(self, *names: str) -> str:
        return "" if (value := self.take(*names)) is None else self.as_text(value, names[0])

    def as_text(self, value: Any, field: str) -> str:
        if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) == math.inf:
            return text_of(value, field)
        self.reading.events.add(NUMBER)
        if isinstance(value, float):
            return value.spelling if isinstance(value, WrittenFloat) else np.format_float_positional(value, trim="0")
        return str(value)

    def take_training_mark(self, is_beside_text: bool = False) -> bool | None:
        """Whether this is to be trained on, if it says so."""
        marks = set()
        if self._owner and verdict_of(self.peek("label")) is not None:
            marks.add(verdict_of(self.take("label")))
        for name in filter(self._values.__contains__, _TRAINING_MARKS):
            mark = truth_of(value := self._values[name])
            is_score = is_beside_text and (mark is None or name == "masked")  # corpora come with many
            is_words = mark is None and not self._owner and _is_words(decoded(value))
            if value == "" or is_score or is_words:
                continue
            if mark is None:
                raise DataError(
                    f"{self._owner}`{name}` should be 0 or 1, but is {value!r:.60}. Other weights cannot be applied. "
                    + self.way_out(name, "" if self._owner else "token_fields or document_fields")
                )
            self.take(name)
            marks.add(mark != (name == "masked"))
        return all(marks) if marks else None

    def way_out(self, name: str, taken_as: str = "") -> str:
        use = f"An objective can take it as one of its {taken_as}. " if taken_as else ""
        return f"{use}If it has nothing to do with training, set data.ignore_fields=[{self._path}{name}]."

    def take_rest(self) -> dict[str, Any]:
        rest, self._untaken = {name: self._values[name] for name in self._untaken}, {}
        return rest

    def leave(self, spelling: str) -> None:
        self.reading.events.add(f"{UNREAD}{self._owner}{spelling!r:.60}")

    def leave_rest(self) -> None:
        for name, spelling in self._untaken.items():
            if self._values[name] not in _EMPTY:
                self.leave(spelling)


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def truth_of(value: Any) -> bool | None:
    """Of a boolean, a 0 or a 1, also as a table's text."""
    value = _from_cell(value)
    return value in _TRUE if value in _TRUE + _FALSE else None


def verdict_of(label: Any) -> bool | None:
    """Whether a label calls an answer good, if it can be a judgement."""
    return False if _from_cell(label) in _BAD else truth_of(label)


def _is_words(value: Any) -> bool:
    """Not a number that JSON would spell otherwise, such as 0,5."""
    return isinstance(value, str) and not re.fullmatch(r"[-+.,\d\s]*\d[\s%]*", value)


def _from_cell(value: Any) -> Any:
    return decoded(value.strip().lower()) if isinstance(value, str) else value


def text_of(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"`{field}` should be text, but is {value!r:.60}.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise DataError(f"`{field}` has {len(value):,} characters, and the limit is {MAX_RECORD_CHARACTERS:,}.")
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        near = value[max(0, error.start - 20) : error.end + 20]
        raise DataError(f"`{field}` is not valid Unicode near {near!r}. Save the file as UTF-8.") from None
    return value


def decoded(value: Any) -> Any:
    """What JSON text stands for, however often it was encoded. Anything else comes back as it is."""
    while isinstance(value, str):
        try:
            value = json.loads(value, parse_float=WrittenFloat)
        except ValueError:
            break
        except RecursionError:
            raise too_deep() from None
        check_depth(value)
    return value


def list_of(value: Any, field: str) -> list[Any]:
    if not isinstance(items := decoded(value), list):
        is_python = isinstance(value, str) and _PYTHON_OBJECTS.match(value)
        cause = " That is Python's spelling, as pandas' to_csv writes it. Use to_json(orient='records', lines=True)."
        raise DataError(
            f"`{field}` should be a list, or the JSON text of one, but is {value!r:.60}.{cause if is_python else ''}"
        )
    return items


def mapping_of(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(mapping := decoded(value), dict):
        raise DataError(f"`{field}` should be an object, or the JSON text of one, but is {value!r:.60}.")
    return mapping
