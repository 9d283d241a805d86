"""Tokenizing a long text in overlapping windows, since a tokenizer takes over 100 bytes of memory for each it is given.

Two windows are joined in the middle of their overlap, where both must have the same tokens.
"""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.errors import DataError

LONG_TEXT_CHARACTERS = 1 << 18
_MARGIN = 1 << 11  # on each side of a joint
_MOST_SHIFTS = 256


class LongEncoding:
    """What is used of the tokenizer's own `Encoding`."""

    def __init__(self) -> None:
        self.ids, self.offsets = array("i"), array("i")

    def __len__(self) -> int:
        return len(self.offsets) // 2 or len(self.ids)

    def token_to_chars(self, token: int) -> tuple[int, int]:
        return self.offsets[2 * token], self.offsets[2 * token + 1]


def encode_long(backend: Any, text: str, with_offsets: bool) -> LongEncoding:
    def tokens(start: int, end: int) -> NDArray[np.int32]:
        """For each token: its first character, its end and its id."""
        encoding = backend.encode(text[start:end], add_special_tokens=False)
        return np.column_stack([np.reshape(encoding.offsets, (-1, 2)) + start, encoding.ids]).astype(np.int32)

    result, start = LongEncoding(), 0
    for first in range(0, len(text), LONG_TEXT_CHARACTERS):
        joint = first + LONG_TEXT_CHARACTERS
        window = tokens(start, joint + _MARGIN)
        own = _starting_in(window, first, joint if joint < len(text) else len(text) + 1)
        result.ids.frombytes(own[:, 2].tobytes())
        result.offsets.frombytes(own[:, :2].tobytes() if with_offsets else b"")
        if joint >= len(text):
            break
        near = joint - _MARGIN // 4, joint + _MARGIN // 4
        # In a run such as 0000..., the tokens depend on where it is entered.
        for start in range(joint - _MARGIN, joint - _MARGIN + _MOST_SHIFTS):
            if np.array_equal(_starting_in(tokens(start, joint + _MARGIN), *near), _starting_in(window, *near)):
                break
        else:
            raise DataError(f"this long text cannot be tokenized in parts near character {joint:,}. Split the record.")
    return result


def _starting_in(tokens: NDArray[np.int32], start: int, end: int) -> NDArray[np.int32]:
    return tokens[(start <= tokens[:, 0]) & (tokens[:, 0] < end)]
