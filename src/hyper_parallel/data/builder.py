"""Writing one set of rows: records are encoded, fitted to `seq_len` and packed, a bounded number at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from hyper_parallel.config import DataConfig
from hyper_parallel.data.encoder import Draft, Encoder
from hyper_parallel.data.examples import Text, Tokens, example_of
from hyper_parallel.data.formats import Record
from hyper_parallel.data.packing import WINDOW_ROWS, pack
from hyper_parallel.data.rows import Document, RowWriter
from hyper_parallel.errors import DataError

_BATCH_RECORDS = 256
_BATCH_CHARACTERS = 1 << 20

_NOTES = {
    "split": "split, being longer than data.seq_len={seq_len}",
    "truncate": "truncated to data.seq_len={seq_len}",
    "drop": "dropped, being longer than data.seq_len={seq_len}",
    "empty": "dropped, being empty",
    "unlabelled": "left with no labelled token",
    "endless": "rendered with no end token after an answer, so the model does not learn to stop there",
}


class _Pending(NamedTuple):
    draft: Draft | Tokens
    where: str
    is_plain_text: bool


class RowBuilder:
    def __init__(self, key: str, data: DataConfig, encoder: Encoder, writer: RowWriter) -> None:
        self._key, self._data, self._encoder, self._writer = key, data, encoder, writer
        self._batch: list[_Pending] = []
        self._window: list[Document] = []
        self._records = self._batch_characters = self._window_tokens = self._labelled_before_fitting = 0
        self._counts: Counter[str] = Counter()

    def add(self, record: Record, columns: Mapping[Any, str]) -> None:
        with _blaming(record.where):
            example = example_of(record, columns, has_chat_template=self._encoder.template is not None)
            draft = self._encoder.draft(example)
        self._records += 1
        self._batch.append(_Pending(draft, record.where, isinstance(example, Text)))
        if isinstance(draft, Draft):
            self._batch_characters += len(draft.text)
            self._counts["endless"] += draft.lacks_end_token
        if len(self._batch) >= _BATCH_RECORDS or self._batch_characters >= _BATCH_CHARACTERS:
            self._encode_batch()

    def finish(self) -> list[str]:
        """Write what is left, and return notes on the records that were not taken as they came."""
        self._encode_batch()
        self._write_window()
        if not self._writer.labelled_tokens:
            raise DataError(f"{self._key} has no labelled token: {self._why_nothing_is_labelled()}")
        self._writer.finish()
        return [
            f"{self._key}: {count:,} of {self._records:,} records {'was' if count == 1 else 'were'} "
            f"{note.format(seq_len=self._data.seq_len)}."
            for event, note in _NOTES.items()
            if (count := self._counts[event])
        ]

    def _encode_batch(self) -> None:
        encoded = self._encoder.tokenize([pending.draft for pending in self._batch])
        for pending, tokens in zip(self._batch, encoded, strict=True):
            with _blaming(pending.where):
                document = self._encoder.check(tokens)
                pieces = self._fit(document, pending.is_plain_text)
            self._labelled_before_fitting += document.labelled_tokens
            self._counts["unlabelled"] += bool(pieces) and not any(piece.labelled_tokens for piece in pieces)
            self._window += pieces
            self._window_tokens += sum(map(len, pieces))
            if self._window_tokens >= WINDOW_ROWS * self._data.seq_len:
                self._write_window()
        self._batch, self._batch_characters = [], 0

    def _fit(self, document: Document, is_plain_text: bool) -> list[Document]:
        seq_len, action = self._data.seq_len, self._data.overlong
        if not len(document):
            self._counts["empty"] += 1
            return []
        if len(document) <= seq_len:
            return [document]
        if action == "error":
            raise DataError(
                f"this record has {len(document)} tokens, but data.seq_len={seq_len}. "
                "Raise data.seq_len, or set data.overlong to split, truncate or drop."
            )
        if action == "auto":
            action = "split" if is_plain_text else "truncate"
        self._counts[action] += 1
        starts = {"split": range(0, len(document), seq_len), "truncate": range(1), "drop": range(0)}[action]
        return [document[start : start + seq_len] for start in starts]

    def _write_window(self) -> None:
        lengths = [len(document) for document in self._window]
        rows = pack(lengths, self._data.seq_len) if self._data.packing else [[index] for index in range(len(lengths))]
        for row in rows:
            self._writer.write([self._window[index] for index in row])
        self._window, self._window_tokens = [], 0

    def _why_nothing_is_labelled(self) -> str:
        if self._records == self._counts["empty"]:
            return "it holds no records, or only empty ones."
        if self._labelled_before_fitting:
            dropped, truncated = self._counts["drop"], self._counts["truncate"]
            fate = f"{dropped:,} were dropped" if dropped else f"{truncated:,} were truncated before the answer"
            return f"of {self._records:,} records, {fate} to fit data.seq_len={self._data.seq_len}. Raise data.seq_len."
        return (
            f"none of its {self._records:,} records has an assistant message, a label other than -100, "
            "or a token to predict after its first."
        )


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{where}: {error}") from error.__cause__
