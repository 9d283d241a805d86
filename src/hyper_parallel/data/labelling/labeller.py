"""From a chunk of records to documents that fit in a row, with a count of what happened to them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.config import DataConfig
from hyper_parallel.data.documents import Document, Documents
from hyper_parallel.data.labelling.encoder import Draft, Encoder
from hyper_parallel.data.labelling.examples import Text, example_of, names_a_record
from hyper_parallel.data.reading.chunks import Chunk, Cursor
from hyper_parallel.data.reading.files import ReadingHints
from hyper_parallel.errors import DataError

_PASSAGE_CHARACTERS_PER_TOKEN = 32  # A text file's passages are then about eight rows long.

_NOTES = {
    "split": "split, being longer than data.seq_len={seq_len}",
    "truncate": "truncated to data.seq_len={seq_len}",
    "drop": "dropped, being longer than data.seq_len={seq_len}",
    "empty": "dropped, being empty",
    "unlabelled": "left with no labelled token",
    "blank answer": "trained on with an empty answer",
    "endless": "rendered with no end token after an answer, so the model does not learn to stop there",
    "unseen tools": "rendered without the `tools`, which this chat template does not write",
    "unseen reasoning": "rendered without some reasoning, which the chat template leaves out",
}


class Labelled(NamedTuple):
    documents: Documents
    counts: Counter[str]
    end: Cursor | None


class Labeller:
    """For one source."""

    def __init__(self, data: DataConfig, encoder: Encoder, columns: Mapping[Any, str]) -> None:
        self._data, self._encoder, self._columns = data, encoder, columns
        self.hints = ReadingHints(
            lambda names: names_a_record(names, columns), _PASSAGE_CHARACTERS_PER_TOKEN * data.seq_len
        )

    def __call__(self, chunk: Chunk) -> Labelled:
        records = [record for piece in chunk.pieces for record in piece.records]
        counts = Counter({"records": len(records), "title lines": sum(piece.title_lines for piece in chunk.pieces)})
        has_template = self._encoder.template is not None
        drafts, are_plain_text, fitted = [], [], []
        try:
            for record in records:
                example = example_of(record, self._columns, has_chat_template=has_template)
                drafts.append(self._encoder.draft(example))
                are_plain_text.append(isinstance(example, Text))
            encodings = self._encoder.tokenize(drafts)
            for record, draft, encoding, is_plain_text in zip(records, drafts, encodings, are_plain_text, strict=True):  # noqa: B007
                for event in draft.events if isinstance(draft, Draft) else ():
                    counts[event] += 1
                fitted.append(self._fit(self._encoder.document(draft, encoding), is_plain_text, counts))
        except DataError as error:
            raise DataError(f"{record.where}: {error}") from error.__cause__
        documents = Documents.of(fitted)
        counts["labelled"] = documents.labelled_tokens
        return Labelled(documents, counts, chunk.end)

    def _fit(self, document: Document, is_plain_text: bool, counts: Counter[str]) -> list[Document]:
        seq_len, action, length = self._data.seq_len, self._data.overlong, len(document.tokens)
        if not length:
            counts["empty"] += 1
            return []
        pieces = [document]
        if length > seq_len:
            if action == "error":
                raise DataError(
                    f"this record has {length} tokens, but data.seq_len={seq_len}. "
                    "Raise data.seq_len, or set data.overlong to split, truncate or drop."
                )
            if action == "auto":
                action = "split" if is_plain_text else "truncate"
            counts[action] += 1
            counts["overlong with labels"] += document.labelled_tokens > 0
            starts = {"split": range(0, length, seq_len), "truncate": range(1), "drop": range(0)}[action]
            pieces = [document.part(start, start + seq_len) for start in starts]
        counts["unlabelled"] += bool(pieces) and not any(piece.labelled_tokens for piece in pieces)
        return pieces


def notes_on(name: str, counts: Counter[str], seq_len: int) -> list[str]:
    """For the user: the records that were not taken as they came."""
    notes = [
        f"{name}: {count:,} of {counts['records']:,} records {'was' if count == 1 else 'were'} "
        f"{note.format(seq_len=seq_len)}."
        for event, note in _NOTES.items()
        if (count := counts[event])
    ]
    if count := counts["title lines"]:
        notes.append(f"{name}: {count:,} {'line' if count == 1 else 'lines'} above a table's header left out.")
    return notes


def check_something_is_labelled(name: str, counts: Counter[str], seq_len: int) -> None:
    records, dropped, truncated = counts["records"], counts["drop"], counts["truncate"]
    if counts["labelled"]:
        return
    if records == counts["empty"]:
        raise DataError(f"{name} holds no records{', only empty ones' if records else ''}.")
    if counts["overlong with labels"]:
        fate = f"{dropped:,} were dropped" if dropped else f"{truncated:,} were truncated before the answer"
        reason = f"of {records:,} records, {fate} to fit data.seq_len={seq_len}. Raise data.seq_len."
    else:
        reason = (
            f"none of {records:,} records has an assistant message, a label other than -100, "
            "or a token to predict after its first."
        )
    raise DataError(f"{name} has no labelled token: {reason}")
