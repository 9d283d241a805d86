"""The images of a comparison: made-up ones in its rows, and the stock model's inputs for a document with any."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.batch import IGNORE, PlacedMedia, Records
from hyper_parallel.batch.media import Media
from hyper_parallel.data import MediaProcessor, Row
from hyper_parallel.errors import InputError
from hyper_parallel.models.building.shrink import KEPT_TOKENS
from hyper_parallel.verify.rows import joined, split

_ONE, _TWO = [(96, 64)], [(32, 56), (48, 32)]  # widths and heights
_COUNTS = (1, 2, 0, 2, 1, 0, 1)
"""Of the first records' images. The others have none, since a tower may take thousands of patches for each."""


class _MadeUp(NamedTuple):
    ids: Sequence[int]
    placed: Sequence[PlacedMedia]


@dataclass(frozen=True)
class TrialImages:
    processor: MediaProcessor
    moved: Mapping[int, int] | None = None
    """For a shrunk model: the new ids of its config's tokens."""
    ordinary: Sequence[int] = ()
    """And those that stand for all others."""

    @property
    def longest(self) -> int:
        """The tokens of a made-up image."""
        return max(len(media) for each in self._made_up for _, media in each.placed)

    def added_to(self, rows: Sequence[Row], records: Records = "text", data_ranks: int = 1) -> list[Row]:
        """Prompts get none, one or two, and the second rank none. A row that is there several times stays one."""
        counts, made = chain(_COUNTS, repeat(0)), dict[Row, Row]()
        for index, row in enumerate(rows):
            if row not in made:
                own = repeat(0) if index % data_ranks == 1 else counts
                made[row] = joined([_with(self._made_up[next(own)], each) for each in split(row, records)])
        return [made[row] for row in rows]

    def stock_inputs(self, row: Row) -> dict[str, Tensor]:
        """From one call of the processor for all its images, where the step makes one for each."""
        input_ids = torch.tensor(row.input_ids, device="cpu")
        return self.processor.stock_inputs(input_ids, row.media) | {"attention_mask": torch.ones_like(input_ids)[None]}

    @cached_property
    def _made_up(self) -> list[_MadeUp]:
        """By their number."""
        one = two = self.processor.made_up(_ONE)
        with suppress(InputError):  # it takes one image for a record, and so the data has no more
            two = self.processor.made_up(_TWO, seed=1)
        return [_MadeUp((), ()), *(self._for_model(*each) for each in (one, two))]

    def _for_model(self, ids: Sequence[int], placed: Sequence[PlacedMedia]) -> _MadeUp:
        if self.moved is None:
            return _MadeUp(ids, placed)
        own = [PlacedMedia(start, replace(media, load=partial(self._load, media))) for start, media in placed]
        return _MadeUp(list(map(self._renumbered, ids)), own)

    def _load(self, media: Media) -> Mapping[str, Tensor]:
        return {**media.inputs, "input_ids": media.inputs["input_ids"].clone().apply_(self._renumbered)}

    def _renumbered(self, token: int) -> int:
        assert self.moved is not None
        return token if token < KEPT_TOKENS else self.moved.get(token, self.ordinary[token % len(self.ordinary)])


def _with(images: _MadeUp, record: Row) -> Row:
    """After the first token of each document, which is in the prompt of both of a pair."""
    documents = split(record)
    if not images.ids or min(map(len, documents)) < 2:
        return record
    count = len(images.ids)
    return joined(
        [
            Row(
                np.insert(each.input_ids, 1, images.ids),
                np.insert(each.shift_labels, 0, [IGNORE] * count),
                np.arange(len(each) + count),
                {name: np.insert(values, 1, np.zeros(count), 0) for name, values in each.token_fields.items()},
                each.document_fields,
                [PlacedMedia(1 + start, media) for start, media in images.placed],
            )
            for each in documents
        ]
    )
