"""Reading the numbers of an objective's fields, and lining them up with a record's tokens."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.data.labelling.fields import decoded
from hyper_parallel.data.schema import FieldSchema, FieldValues, type_event
from hyper_parallel.errors import DataError

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def field_values(given: Mapping[str, Any], schema: FieldSchema, events: set[str]) -> FieldValues:
    """It adds their types to `events`."""
    values = {}
    for name, raw in given.items():
        if raw is None:
            raise DataError(
                f"the objective takes `{name}`, which is missing, null or NaN in this record. Give it a value. "
                f"If it has another name, give the source as {{path: ..., columns: {{{name}: that name}}}}."
            )
        array = values[name] = _array(raw, name)
        events.add(type_event(name, array.dtype.kind))
        if array.ndim and name in schema.document:
            raise DataError(
                f"`{name}` is one of the objective's document_fields, so it should be one number, but is {raw!r:.60}. "
                "For a number for each token, move it to token_fields."
            )
        if (fixed := schema.types.get(name)) in (np.bool_, np.int64) and not _fits(array, fixed):
            held, example = ("true or false", "1 or 1.0") if fixed is np.bool_ else ("whole numbers", "1.0")
            raise DataError(
                f"`{name}` is {raw!r:.60}, but the stream began with only {held} in it, which fixed its type. "
                f"Write all its values as in {example}, or turn off data.streaming."
            )
    return values


def lined_up(values: FieldValues, schema: FieldSchema, tokens: int, is_real: list[int] | None) -> FieldValues:
    """With a value for each token. `is_real` is the attention mask of a record that came as `input_ids`."""
    result = dict(values)
    for name in schema.token:
        array = values[name]
        if is_real is not None:
            if array.shape != (len(is_real),):
                has = f"has {len(array):,} entries" if array.ndim else "is a single number"
                remedy = "Align them." if array.ndim else "Give a list, or move it to the objective's document_fields."
                raise DataError(f"`{name}` {has} for {len(is_real):,} input_ids. {remedy}")
            result[name] = array[np.array(is_real, dtype=bool)]
        elif not array.ndim:
            result[name] = np.full(tokens, array)
        elif len(array) != tokens:
            raise DataError(
                f"`{name}` has {len(array):,} entries for {tokens:,} tokens, which include BOS, EOS and the chat "
                "template's. Align them, give one number for all tokens, or give the record as input_ids."
            )
    return result


def _array(raw: Any, name: str) -> NDArray[Any]:
    value = decoded(raw.lower()) if isinstance(raw, str) else raw
    items = value if isinstance(value, list) else [value]
    if not all(issubclass(kind, int | float) for kind in set(map(type, items))):
        items = [_number(item, name) for item in items]
    kinds = set(map(type, items))
    dtype = np.bool_ if kinds <= {bool} else np.int64 if kinds <= {bool, int} else np.float64
    try:
        array = np.array(items, dtype=dtype)
    except OverflowError:
        raise DataError(f"`{name}` holds a whole number that does not fit in 64 bits. Scale it down.") from None
    if dtype is np.float64 and len(wrong := array[~(np.abs(array) <= _LARGEST_FLOAT)]):
        raise DataError(f"`{name}` holds {wrong[0]}, which is not a finite number in fp32. Give it another value.")
    return array if isinstance(value, list) else array.reshape(())


def _number(item: Any, name: str) -> int | float:
    """Tables also have spellings that JSON lacks, such as `.5` and `+1`."""
    if isinstance(item, int | float):
        return item
    for kind in (int, float) if isinstance(item, str | Decimal) else ():
        with suppress(ValueError):
            return kind(str(item))
    raise DataError(f"`{name}` should hold numbers, such as 1234.5, or true and false, but holds {item!r:.60}.")


def _fits(array: NDArray[Any], dtype: type) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(array.astype(dtype), array)
