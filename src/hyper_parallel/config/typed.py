"""The one reader of values, for files, overrides and flags. What a text means depends on its key's type."""

import re
import unicodedata
from collections.abc import Set
from decimal import Decimal
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from hyper_parallel.errors import ConfigError

_BOOLEANS = {**dict.fromkeys(("true", "yes", "on"), True), **dict.fromkeys(("false", "no", "off"), False)}
_OTHER_NAMES = {
    "bfloat16": "bf16", "bfloat16-mixed": "bf16-mixed", "float16": "fp16", "float32": "fp32",
    "adamw-torch": "adamw", "adamw-torch-fused": "adamw", "all": "all-linear",
}  # fmt: skip
# By the end of a key's name. Memory that is sold as 80 GB is 80 GiB.
_UNITS = {
    r"(ratio|dropout|eval|weight)": {"%": "0.01"},
    "_gib": {"g": 1, "gb": 1, "gib": 1, "mb": 2**-10, "mib": 2**-10, "tb": 1024, "tib": 1024},
    "_minutes": {"m": 1, "min": 1, "minutes": 1, "h": 60, "hours": 60},
    "timeout_s": {"s": 1, "m": 60, "min": 60, "h": 3600},
}
_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = re.compile(rf"([-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]{{1,4}})?)\s?([a-z%]*)")
_GROUPED = re.compile(r"(?!0)\d{1,3}([.,'\s]\d{3})+")
_WITH_COMMA = re.compile(r"[-+]?[0-9.]+,[0-9.]+(e[-+]?[0-9]+)?\s?%?")
_MAX_NUMBER_CHARACTERS = 100


class Plain(str):
    """Text that stood in no quotes, and so may be a number or a keyword."""


def kinds_of(annotation: Any) -> frozenset[Any]:
    """The types and the choices that it allows, at any depth."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return frozenset(part if isinstance(part, str) else type(part) for part in parts)
    parts = parts[:1] if origin is Annotated else parts[1:] if origin is dict else parts
    return frozenset([list if origin is tuple else origin or annotation]).union(*map(kinds_of, parts))


def read_value(value: Any, key: str, kinds: Set[Any]) -> Any:
    """What was plainly meant. All else comes back for the key's own check to refuse."""
    if not isinstance(value, str | bool | list | dict):
        return value
    takes_section = any(isinstance(kind, type) and issubclass(kind, BaseModel) for kind in kinds)
    if isinstance(value, list):
        inner = kinds - {list, NoneType} - ({float} if takes_section else set())
        return [read_value(item, key, inner) for item in value]
    if isinstance(value, dict):
        return value if takes_section else {name: read_value(value[name], f"{key}.{name}", kinds) for name in value}
    if isinstance(value, Plain):
        _check_characters(value, key)
    elif isinstance(value, str) and (Any in kinds or str in kinds or (takes_section and not value.endswith("%"))):
        return value
    word = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    if meanings := _keywords(value, word, key, kinds, takes_section):
        return meanings[0]
    # Beside choices, a single word is a wrong one, and the commas of a text are a pattern's own.
    is_whole = any(isinstance(kind, str) for kind in kinds) and (str in kinds or word.isalpha())
    if list in kinds and not (takes_section or is_whole or key == "output.samples" or isinstance(value, bool)):
        return read_value([Plain(item.strip()) for item in value.strip("()").split(",")], key, kinds)
    if kinds & {int, float, Any} and (number := _number(word, key, kinds)) is not None:
        return number
    if takes_section or isinstance(value, bool):
        return value
    return str(value) if str in kinds else _BOOLEANS.get(word, str(value))


def _keywords(value: str | bool, word: str, key: str, kinds: Set[Any], takes_section: bool) -> list[Any]:
    """Its meanings as one of the key's choices, or as a way to turn the key on or off."""
    choices = {kind.replace("_", "-"): kind for kind in kinds if isinstance(kind, str)}
    name = word.removeprefix("torch.").replace("_", "-")
    names = [name, _OTHER_NAMES.get(name)]
    if Any in kinds or key.endswith((">.name", ">.split", ">.revision")):  # to other libraries, `none` is a word
        return [None] if value == "None" else []
    # A file may be called `no`.
    is_off = word in ("none", "false") or (word in ("no", "off") and (bool(choices) or str not in kinds))
    names += ["none", "never"] if is_off else ["auto"] if _BOOLEANS.get(word) and "never" in choices else []
    found: list[Any] = [choices[each] for each in names if each in choices]
    if is_off and bool not in kinds and (NoneType in kinds or (list in kinds and bool(choices))):
        found.append(None)
    if _BOOLEANS.get(word) and takes_section and list not in kinds:
        found.append({})
    return found


def _number(word: str, key: str, kinds: Set[Any]) -> int | float | None:
    if len(word) > _MAX_NUMBER_CHARACTERS:
        return None
    number = _NUMBER.fullmatch(word)
    is_doubtful_time = key.endswith(("_minutes", "timeout_s")) and word.endswith("0")  # 1.440 minutes are a day
    if _GROUPED.fullmatch(word) and (not number or not kinds & {float, Any} or is_doubtful_time):
        raise ConfigError(
            f"{key}={word} can be read in two ways, since what separates thousands differs from country to country. "
            f"Write {''.join(filter(str.isdecimal, word))}, or a fraction with a point and no zeros at its end."
        )
    if _WITH_COMMA.fullmatch(word):
        raise ConfigError(f"{key}={word} has a comma. Write a fraction with a point, and a list in square brackets.")
    if number is None:
        return None
    digits, unit = number.groups()
    if not unit:
        return float(digits) if "." in digits or "e" in digits else int(digits)
    units: Any = next((each for end, each in _UNITS.items() if re.search(f"{end}$", key) and Any not in kinds), {})
    return float(Decimal(digits) * Decimal(units[unit])) if unit in units else None


def _check_characters(text: str, key: str) -> None:
    if text.startswith(tuple("“”„‘’‚«")):  # noqa: RUF001
        raise ConfigError(f'{key}={text:.200} has curly quotes, as word processors type them. Use straight ones (").')
    if hidden := [each for each in text[:1] + text[-1:] if unicodedata.category(each) == "Cf"]:
        raise ConfigError(f"{key}={text!r:.200} has the invisible character U+{ord(hidden[0]):04X}. Type it again.")
