"""Reading the values of a record, with a message for each that is not of its kind."""

import json
from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.reading.records import MAX_RECORD_CHARACTERS
from hyper_parallel.errors import DataError


def named(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Fields by lower-case name. Null counts as absent."""
    fields = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    if len(fields) < len(raw):
        for key in fields:
            spellings = [each for each, value in raw.items() if value is not None and each.strip().lower() == key]
            if raw.get(key) is not None:
                fields[key] = raw[key]  # an exact name wins
            elif len(spellings) > 1 and key:
                raise DataError(f"{spellings[0]!r} and {spellings[1]!r} differ only in case or spaces. Rename one.")
    return fields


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
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except (ValueError, RecursionError):
        pass
    return value


def list_of(value: Any, field: str) -> list[Any]:
    if not isinstance(items := decoded(value), list):
        raise DataError(f"`{field}` should be a list, or the JSON text of one, but is {value!r:.60}.")
    return items


def mapping_of(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(mapping := decoded(value), dict):
        raise DataError(f"`{field}` should be an object, or the JSON text of one, but is {value!r:.60}.")
    return mapping
