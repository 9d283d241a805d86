"""Rows as a person can check them."""

import bisect
import itertools

from hyper_parallel.batch import Records
from hyper_parallel.data.batching.rows import IGNORE, Row
from hyper_parallel.data.prepare import PreparedData
from hyper_parallel.data.tokenizer import Tokenizer

OPEN, CLOSE = "⟦", "⟧"
_NEXT_DOCUMENT = "\n--- next document ---\n"
_SIDES = ("chosen", "rejected")
_MOST_VALUES = 16


def first_rows(data: PreparedData, count: int) -> list[Row]:
    """The rows that a run starts with, within its first epoch."""
    return next(data.steps(count)).rows if count else []


def marked_text(row: Row, tokenizer: Tokenizer | None, records: Records = "text") -> str:
    """The row's documents, with the tokens that are predicted in brackets. Without a tokenizer they are numbers."""
    is_labelled = [False, *(row.shift_labels[:-1] != IGNORE).tolist()]
    starts = [index for index, position in enumerate(row.position_ids.tolist()) if position == 0]
    ids = row.input_ids.tolist()
    hidden = {place for start, media in row.media for place in range(start + 1, start + len(media))}
    documents = []
    for number, (start, end) in enumerate(itertools.pairwise([*starts, len(row)])):
        shown = [place for place in range(start, end) if place not in hidden]
        notes = {shown.index(at) + 1: f"\u00d7{len(media):,}" for at, media in row.media if start <= at < end}
        text = _marked_document([ids[at] for at in shown], [is_labelled[at] for at in shown], notes, tokenizer)
        documents.append(text + _fields(row, number, slice(start, end)))
    if records == "pairs":
        return "\n".join(f"--- {side} ---\n{text}" for side, text in zip(itertools.cycle(_SIDES), documents))
    return _NEXT_DOCUMENT.join(documents)


def _fields(row: Row, document: int, tokens: slice) -> str:
    lines = [f"{name}: {values[document]!s}" for name, values in row.document_fields.items()]
    for name, values in row.token_fields.items():
        own = values[tokens]
        lines.append(f"{name}: {' '.join(map(str, own[:_MOST_VALUES]))}{' ...' * (len(own) > _MOST_VALUES)}")
    return "".join(f"\n--- {line}" for line in lines)


def _marked_document(
    ids: list[int], is_labelled: list[bool], notes: dict[int, str], tokenizer: Tokenizer | None
) -> str:
    """Each of the `notes` follows so many tokens."""

    def decoded(tokens: list[int]) -> str:
        if tokenizer is None:
            return " ".join(map(str, tokens))
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    # A run is not decoded alone, because that can lose the space before its first word.
    text, runs, start, tokens = decoded(ids), [], 0, 0
    for (labelled, _), run in itertools.groupby(
        (labelled, bisect.bisect_right(list(notes), place)) for place, labelled in enumerate(is_labelled)
    ):
        tokens += len(list(run))
        end = len(text) if tokens == len(ids) else len(decoded(ids[:tokens]).rstrip("\ufffd"))
        runs.append(f"{OPEN}{text[start:end]}{CLOSE}" if labelled else text[start:end])
        runs.append(notes.get(tokens, ""))
        start = end
    return "".join(runs)
