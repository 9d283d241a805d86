"""From a chunk of records to documents that fit in a row, with a count of what happened to them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from hyper_parallel.batch import Records
from hyper_parallel.config import DataConfig
from hyper_parallel.data.documents import Document, DocumentArrays, Labelled
from hyper_parallel.data.labelling.encoder import Draft, Encoder
from hyper_parallel.data.labelling.examples import example_of, names_a_record, wanted_fields
from hyper_parallel.data.labelling.fields import IGNORED, INNER, NUMBER, UNREAD, Reading
from hyper_parallel.data.labelling.kinds import Text, Tokens
from hyper_parallel.data.labelling.numbers import field_values, lined_up
from hyper_parallel.data.reading.chunks import Chunk
from hyper_parallel.data.reading.files import ReadingHints
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.schema import NO_FIELDS, FieldSchema, FieldValues
from hyper_parallel.errors import ConfigError, DataError

INPUT_SIZE = "size of the input"
_MOST_FIELDS_LISTED, _MOST_READERS_NOTES = 20, 5
_READERS_NOTE = "note "
_TOO_LONG = ("drop", "long prompt", "equal when cut")
_LEFT_OUT = ("no answer", "empty answer", "unlabelled answer", "equal", "null", "marked", *_TOO_LONG)
_PASSAGE_CHARACTERS_PER_TOKEN = 32  # A text file's passages are then about eight rows long.

_NOTES = {
    "split": "split, being longer than data.seq_len={seq_len}",
    "truncate": "truncated to data.seq_len={seq_len}",
    "drop": "dropped, being longer than data.seq_len={seq_len}",
    "long prompt": "dropped, having a prompt that leaves no room for an answer in data.seq_len={seq_len}",
    "equal when cut": "dropped, having answers that do not differ within data.seq_len={seq_len}",
    "equal": "dropped, having equal answers",
    "empty answer": "dropped, having an answer that is empty or null",
    "unlabelled answer": "dropped, having an answer with no token to train on",
    "implied prompt": "read with the common start of both texts in place of a `prompt`",
    "two prompts": "trained on with chats that differ in more than the assistant's messages",
    "prompt twice": (
        "trained on with a `prompt` that the answers repeat, so that it is there twice. If they are whole texts, set "
        "data.ignore_fields=[prompt]"
    ),
    "empty": "dropped, being empty",
    "no answer": "dropped, having an empty `completion` or `output`",
    "null": "dropped, having null or NaN as their `text`, `prompt` or the like",
    "no prompt": "trained on with an empty `prompt` or `instruction`",
    "marked": "dropped, being marked as not to be trained on",
    NUMBER: "read with a number as text, such as 4 as '4' and 4.0 as '4.0'",
    "unlabelled": "left with no labelled token",
    "no marks": "given their images at the start of the prompt, having no mark or content part for them",
    "mark as text": "trained on with <image> as text, having no image. `columns: {{images: NAME}}` names their column",
    "lost image": "cut before an image, which is not trained on. Raise data.seq_len, or lower data.image_pixels",
    "blank answer": "trained on with an empty answer",
    "endless": "rendered with no end token after an answer, so the model does not learn to stop there",
    "unseen tools": "rendered without the `tools`, which this chat template does not write",
    "unseen reasoning": "rendered without some reasoning, which the chat template leaves out",
    "unseen context": "rendered without some of the context, such as a system message, which the template leaves out",
    "trained context": "marked for training on a message that is not the assistant's, which takes data.train_on=all",
}


class Drafted(NamedTuple):
    """A record that waits for the tokenizer."""

    drafts: Sequence[Draft | Tokens]
    values: list[FieldValues]
    """The objective's fields, for each document to come."""
    is_plain_text: bool = False


class Labeller:
    """For one source."""

    def __init__(
        self, data: DataConfig, encoder: Encoder, columns: Mapping[Any, str], schema: FieldSchema = NO_FIELDS
    ) -> None:
        self._data, self._encoder, self._columns, self.schema = data, encoder, columns, schema
        self._ignored = {name.strip().lower() for name in data.ignore_fields}
        self.hints = reading_hints(data, columns, schema.records)
        self.media_of = encoder.media_of

    def __call__(self, chunk: Chunk, keeps_all: bool = False) -> Labelled:
        records = [record for piece in chunk.pieces for record in piece.records]
        counts = Counter({"records": len(records), "title lines": sum(piece.title_lines for piece in chunk.pieces)})
        counts.update(_READERS_NOTE + note for piece in chunk.pieces for note in piece.notes)
        kept, fitted = [], []
        unread: Counter[str] = Counter()
        try:
            for record in records:
                reading = Reading(
                    self._ignored, set(), keeps_all, dict.fromkeys(self.schema.names), self._encoder.marks
                )
                if drafted := self._draft(record, reading):
                    kept.append((record, drafted))
                for event in reading.events:
                    (unread if event.startswith(UNREAD) else counts)[event] += 1
            encodings = iter(self._encoder.tokenize([draft for _, drafted in kept for draft in drafted.drafts]))
            for record, drafted in kept:  # noqa: B007
                whole = [self._encoder.document(draft, next(encodings)) for draft in drafted.drafts]
                fitted.append(self._finish(drafted, whole, counts))
        except DataError as error:
            raise type(error)(f"{record.where}: {error}") from error.__cause__
        counts.update(dict(_commonest(unread)))
        documents = DocumentArrays.of(fitted, self.schema)
        counts["labelled"] = documents.labelled_tokens
        if self.schema.has_media:
            counts[INPUT_SIZE] = sum(piece.size for piece in chunk.pieces)
            for pieces in fitted:
                own = pieces[:1] if self.schema.records == "pairs" else pieces  # both answers have the prompt's
                counts.update(each["kind"] for piece in own for at in piece.media for each in at.item["references"])
        return Labelled(documents, counts, chunk.end)

    def has_changed(self, item: Any) -> bool:
        """Whether the images of a stretch that it gave are now others."""
        return self._encoder.expander is not None and self._encoder.expander.processor.has_changed(item)

    def _draft(self, record: Record, reading: Reading) -> Drafted | None:
        if (example := example_of(record, self._columns, reading, self._encoder.template is not None)) is None:
            return None
        draft = self._encoder.draft(example, record, reading.events)
        values = field_values(reading.for_objective, self.schema, reading.events)
        return Drafted([draft], [values], isinstance(example, Text))

    def _finish(self, drafted: Drafted, documents: list[Document], counts: Counter[str]) -> list[Document]:
        """From a document for each draft to those that are trained on."""
        document = self._with_fields(documents[0], drafted.drafts[0], drafted.values[0])
        return self._fit(document, drafted.is_plain_text, counts)

    def _with_fields(self, document: Document, draft: Draft | Tokens, values: FieldValues) -> Document:
        if not values:
            return document
        mask = (draft.attention_mask or [1] * len(draft.input_ids)) if isinstance(draft, Tokens) else None
        return document._replace(fields=lined_up(values, self.schema, len(document.tokens), mask))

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
            if action == "split":
                pieces = [document.part(start, end) for start, end in pairwise(_cuts(document, seq_len))]
            else:
                end = document.cut_before(seq_len) if action == "truncate" else 0
                pieces = [document.part(0, end)] if end else []
                counts["lost image"] += action == "truncate" and sum(len(each.media) for each in pieces) < len(
                    document.media
                )
        counts["unlabelled"] += bool(pieces) and not any(piece.labelled_tokens for piece in pieces)
        return pieces


def reading_hints(data: DataConfig, columns: Mapping[Any, str], records: Records) -> ReadingHints:
    passage_characters = _PASSAGE_CHARACTERS_PER_TOKEN * data.seq_len
    return ReadingHints(
        lambda names: names_a_record(names, columns), wanted_fields(columns, records), passage_characters
    )


def _cuts(document: Document, seq_len: int) -> list[int]:
    cuts = [0]
    while cuts[-1] < len(document.tokens):
        cuts.append(document.cut_before(cuts[-1] + seq_len))
        if cuts[-1] <= cuts[-2]:
            raise DataError(
                f"an image or a video of this record has more tokens than data.seq_len={seq_len}, and cannot be split. "
                "Raise data.seq_len, lower data.image_pixels, or set data.overlong=drop."
            )
    return cuts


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
    of_readers = [event.removeprefix(_READERS_NOTE) for event in counts if event.startswith(_READERS_NOTE)]
    notes += of_readers[:_MOST_READERS_NOTES]
    if len(of_readers) > _MOST_READERS_NOTES:
        notes.append(f"{name}: {len(of_readers) - _MOST_READERS_NOTES:,} more notes on its files are not shown.")
    if unread := _commonest({event: count for event, count in counts.items() if event.startswith(UNREAD)}):
        listed = [f"{event.removeprefix(UNREAD)} (in {count:,})" for event, count in unread[:_MOST_FIELDS_LISTED]]
        more = ", and more" * (len(unread) > len(listed))
        notes.append(
            f"{name}: of {counts['records']:,} records, these fields were not read: {', '.join(listed)}{more}."
        )
    return notes


def _commonest(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    """One more than are listed, which shows that there are more."""
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[: _MOST_FIELDS_LISTED + 1]


def check_ignored_fields_exist(data: DataConfig, counts: Counter[str], has_seen_all: bool) -> list[str]:
    """`counts` are those of all the sources. A stream may have the field further on, so it only gets a note."""
    where = "" if has_seen_all else " at the start of the stream"
    notes = [
        f"data.ignore_fields names {name!r}, which no record{where} has. Check its spelling. A message's field is "
        f"named as in {INNER}weight."
        for name in data.ignore_fields
        if not counts[IGNORED + name.strip().lower()]
    ]
    if notes and has_seen_all:
        raise ConfigError(notes[0])
    return notes


def check_something_is_labelled(name: str, counts: Counter[str], seq_len: int) -> None:
    records, dropped, truncated = counts["records"], counts["drop"], counts["truncate"]
    if counts["labelled"]:
        return
    if records == counts["empty"]:
        raise DataError(f"{name} holds no records{', only empty ones' if records else ''}.")
    if counts["overlong with labels"]:
        fate = f"{dropped:,} were dropped" if dropped else f"{truncated:,} were truncated before the answer"
        reason = f"of {records:,} records, {fate} to fit data.seq_len={seq_len}. Raise data.seq_len"
        reason += ", or lower data.image_pixels." if counts["lost image"] else "."
    elif left_out := [f"{counts[each]:,} were {_NOTES[each]}" for each in _LEFT_OUT if counts[each]]:
        reason = f"of {records:,} records, {' and '.join(left_out).format(seq_len=seq_len)}."
        reason += " Raise data.seq_len." * any(counts[each] for each in _TOO_LONG)
    else:
        reason = (
            f"none of {records:,} records has an assistant message, a label other than -100, "
            "or a token to predict after its first."
        )
    raise DataError(f"{name} has no labelled token: {reason}")
