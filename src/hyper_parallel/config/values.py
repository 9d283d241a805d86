"""The kinds of value that config keys take."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

# Far above real use. See docs/limits.md.
MAX_RANKS = 1 << 20
MAX_COUNT = 10**15


def _refuse_boolean(value: Any) -> Any:
    # Python counts True as 1, which would turn `tp: yes` into tp=1.
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _refuse_control_characters(path: str) -> str:
    if re.search(r"[\x00-\x1f]", path):
        raise ValueError("Input should be free of control characters. In double quotes, a \\ starts one: write /")
    return path


def as_list(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str | int | float) else value


def expand_home(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # Path.expanduser would raise on an unknown user, and tidy the rest of the path.
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111


NotBoolean = BeforeValidator(_refuse_boolean)

Auto = Literal["auto"]
PositiveInt = Annotated[int, Field(gt=0, le=MAX_COUNT), NotBoolean]
Ranks = Annotated[int, Field(gt=0, le=MAX_RANKS), NotBoolean]
Chunks = Annotated[int, Field(gt=0, le=1024), NotBoolean]
NonNegativeInt = Annotated[int, Field(ge=0), NotBoolean]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NotBoolean]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), NotBoolean]
Ratio = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), NotBoolean]
RatioBelowOne = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), NotBoolean]
Location = Annotated[str, Field(min_length=1), BeforeValidator(expand_home), AfterValidator(_refuse_control_characters)]
