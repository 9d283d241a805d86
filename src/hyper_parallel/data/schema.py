"""The records that an objective takes, their fields, and how the values of those are stored."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.batch import Records
from hyper_parallel.errors import ObjectiveError

FieldValues = Mapping[str, NDArray[Any]]
"""Of one document: a token field has one dimension, and a document field none."""

_TYPES = {"b": np.bool_, "i": np.int64, "f": np.float32}
"""By NumPy's letter for their kind, the narrowest first."""
_MODEL_INPUTS = ("input_ids", "labels", "shift_labels", "position_ids", "attention_mask")


@dataclass(frozen=True)
class FieldSchema:
    """A field's type is known only when all records have been read, so each document stores its own.

    It has 8 bytes for whether each field is a float, for each document field, and for each token of each token field.
    """

    token: tuple[str, ...] = ()
    document: tuple[str, ...] = ()
    types: Mapping[str, type] = field(default_factory=dict)
    records: Records = "text"
    needs_endings: bool = False
    has_media: bool = False
    """Whether the run has images."""

    @classmethod
    def of(
        cls, token: Iterable[str], document: Iterable[str], records: Records = "text", needs_endings: bool = False
    ) -> Self:
        if isinstance(token, str) or isinstance(document, str):
            raise ObjectiveError("token_fields and document_fields are tuples of names, such as ('reward',).")
        document = {*document, "label"} if records == "judged" else set(document)
        schema = cls(tuple(sorted(set(token))), tuple(sorted(document)), {}, records, needs_endings)
        for name in schema.names:
            if name.lower() in _MODEL_INPUTS:
                raise ObjectiveError(f"{name} is an input of the model, so it cannot be an objective's field.")
            if schema.names.count(name) > 1:
                raise ObjectiveError(f"{name} is in both token_fields and document_fields. Leave it in one.")
        return schema

    @property
    def names(self) -> tuple[str, ...]:
        return self.document + self.token

    @property
    def documents_together(self) -> int:
        """How many that follow each other must share a row."""
        return 2 if self.records == "pairs" else 1

    @property
    def description(self) -> dict[str, Any]:
        """Empty for text without fields, as saved runs have it."""
        kinds = {"the objective's token_fields": self.token, "the objective's document_fields": self.document}
        records: dict[str, str] = {} if self.records == "text" else {"the objective's records": self.records}
        records |= {"the objective's scores": "of endings"} if records and self.needs_endings else {}
        return {key: list(names) for key, names in kinds.items() if names} | records

    def typed(self, counts: Counter[str]) -> Self:
        """With the widest type that each field had, as `type_event` was counted."""
        seen = {name: [each for kind, each in _TYPES.items() if counts[type_event(name, kind)]] for name in self.names}
        return replace(self, types={name: types[-1] if types else np.float32 for name, types in seen.items()})

    def size(self, documents: int, tokens: int) -> int:
        return documents * (2 * len(self.document) + len(self.token)) + tokens * len(self.token)

    def pack(self, fields: FieldValues) -> NDArray[np.int64]:
        arrays = [fields[name].reshape(-1) for name in self.names]
        are_floats = [array.dtype == np.float64 for array in arrays]
        bits = [array.view(np.int64) if array.dtype == np.float64 else array for array in arrays]
        return np.concatenate([are_floats, *bits], dtype=np.int64)

    def unpack(self, packed: NDArray[np.int64]) -> FieldValues:
        are_floats, numbers, lists = np.split(packed, [len(self.names), self.size(1, 0)])
        arrays = [*numbers, *(np.split(lists, len(self.token)) if self.token else ())]
        return {
            name: np.asarray(bits.view(np.float64) if is_float else bits, dtype=self.types[name])
            for name, is_float, bits in zip(self.names, are_floats, arrays, strict=True)
        }


NO_FIELDS = FieldSchema()


def type_event(name: str, kind: str) -> str:
    return f"type {kind} {name}"
