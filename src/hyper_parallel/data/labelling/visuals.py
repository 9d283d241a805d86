"""Putting a record's images and videos at their places in its text: its content parts, or else its marks."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from hyper_parallel.data.labelling.content import COLUMNS, MEDIA_COLUMNS, Kind, Passage, Visual
from hyper_parallel.data.labelling.fields import Fields, list_of
from hyper_parallel.data.labelling.kinds import Chat, Completion, Example, Text, Tokens
from hyper_parallel.data.reading.records import Record
from hyper_parallel.errors import DataError

AnyExample = TypeVar("AnyExample", bound=Example)

_NOTHING: tuple[Any, ...] = (None, "", {}, [], {"bytes": None, "path": None})
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)\s*\Z", re.IGNORECASE)


def illustrated(example: AnyExample, fields: Fields, record: Record) -> AnyExample:
    """With the record's images and videos in it."""
    chat = example.messages if isinstance(example, Chat) else []
    if fields.reading.marks == "never" and not (fields.filled(MEDIA_COLUMNS) or any(m.words.between for m in chat)):
        return example
    keys = {key.strip().lower() for key in record.fields}
    keys = {
        key for key in MEDIA_COLUMNS if key in fields.renamed or (key in keys and key not in fields.reading.ignored)
    }
    if isinstance(example, Chat):
        turns = [turn for turn, message in enumerate(chat) if message.role != "assistant"]
        first = next((number for number, turn in enumerate(turns) if chat[turn].role == "user"), 0)
        words = dict(zip(turns, _with_visuals([chat[turn].words for turn in turns], first, fields, keys), strict=True))
        _check_marks_left(list(words.values()), fields, record)
        return replace(example, messages=[m._replace(words=words[n]) if n in words else m for n, m in enumerate(chat)])
    if isinstance(example, Completion):
        [prompt] = _with_visuals([Passage(example.prompt)], 0, fields, keys)
        _check_marks_left([prompt], fields, record)
        return replace(example, prompt=prompt.text, between=prompt.between)
    # A corpus often has a picture or a class beside each text, which says nothing about training on the text.
    marks = [f"<{kind}>" for kind, names in COLUMNS.items() if not keys.isdisjoint(names)]
    if isinstance(example, Text) and any(mark in example.text for mark in marks):
        [text] = _with_visuals([Passage(example.text)], 0, fields, keys)
        return replace(example, text=text.text, between=text.between)
    if isinstance(example, Tokens) and (name := fields.filled(MEDIA_COLUMNS)):
        raise DataError(f"`{name}` cannot go with given tokens. Give the record as messages. {fields.way_out(name)}")
    return example


def visuals_of(example: Example) -> list[Visual]:
    if isinstance(example, Chat):
        return [visual for message in example.messages for _, visual in message.words.between if visual]
    return [] if isinstance(example, Tokens) else [visual for _, visual in example.between if visual]


def _with_visuals(passages: Sequence[Passage], first: int, fields: Fields, keys: Container[str]) -> list[Passage]:
    """Those that have no place open the passage with the index `first`, as in TRL.

    Args:
        passages: The texts that the model is given, as opposed to those that it writes.
        keys: Of the record, also the empty ones.
    """
    passages = list(passages)
    for kind in reversed(COLUMNS):
        names = [name for name in COLUMNS[kind] if name in fields.renamed] or COLUMNS[kind]
        name = fields.filled(names) or names[0]
        values = _values(fields.take(*names), name)
        is_named = any(name in keys for name in names)
        # Elsewhere in a record that has no such column, it is likelier to be markup that the text is about.
        is_expected = fields.reading.marks == "always" and kind == "image" and any(map(_has_mark_at_an_end, passages))
        if not _of_kind(passages, kind) and (values or is_expected or (is_named and fields.reading.marks != "never")):
            passages = [_with_marks_read(passage, kind) for passage in passages]
        if values and passages and not _of_kind(passages, kind):
            fields.reading.events.add("no marks")
            opening = ((0, Visual(kind)),) * len(values)
            passages[first] = passages[first]._replace(between=opening + passages[first].between)
        passages = _filled(passages, kind, values, name)
    return passages


def _check_marks_left(passages: Sequence[Passage], fields: Fields, record: Record) -> None:
    """A model that reads images would learn to answer without seeing them."""
    if fields.reading.marks == "never" or _of_kind(passages, "image") or not any(map(_has_mark_at_an_end, passages)):
        return
    for name, value in record.fields.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str) and _IMAGE_FILE.search(first) and name.strip().lower() not in fields.reading.ignored:
            raise DataError(
                f"this record has the mark <image>, and `{name}` names a picture but is not read. Give the source "
                f"`columns: {{images: {name}}}`, or to train on the text alone, set data.ignore_fields=[{name}]."
            )
    fields.reading.events.add("mark as text")


def _values(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and re.match(r'\s*\[\s*["\'\[\]{]', value):  # a table's cell
        value = list_of(value, name)
    is_frames = name == "video" and isinstance(value, list) and not any(isinstance(each, list) for each in value)
    return [each for each in (value if isinstance(value, list) and not is_frames else [value]) if each not in _NOTHING]


def _of_kind(passages: Sequence[Passage], kind: Kind) -> list[Visual]:
    return [visual for passage in passages for visual in passage.visuals if visual.kind == kind]


def _has_mark_at_an_end(passage: Passage) -> bool:
    return passage.text.startswith("<image>") or passage.text.rstrip().endswith("<image>")


def _with_marks_read(passage: Passage, kind: Kind) -> Passage:
    """The line break that LLaVA puts between a mark and the words is the template's to write."""
    if f"<{kind}>" not in passage.text:
        return passage
    found = [each.span() for each in re.finditer(rf"\n<{kind}>\Z|<{kind}>\n?", passage.text)]

    def moved(place: int) -> int:
        return place - sum(min(place, end) - start for start, end in found if start < place)

    between = sorted([*passage.between, *((start, Visual(kind)) for start, _ in found)], key=lambda pair: pair[0])
    kept = zip((0, *(end for _, end in found)), (*(start for start, _ in found), None), strict=True)
    return Passage(
        "".join(passage.text[start:end] for start, end in kept),
        tuple((moved(start), moved(end)) for start, end in passage.masked if moved(start) < moved(end)),
        tuple((moved(place), visual) for place, visual in between),
    )


def _filled(passages: list[Passage], kind: Kind, values: list[Any], name: str) -> list[Passage]:
    places = _of_kind(passages, kind)
    empty = sum(place.value is None for place in places)
    if len(values) not in (empty, len(places)):
        raise DataError(
            f"this record has {_counted(len(values), kind)} in `{name}`, but its prompts have "
            f"{_counted(empty or len(places), 'place')} for one. Give each {kind} one mark <{kind}>, or one content "
            f"part of the type {kind}."
        )
    if not values:
        return passages
    left: Iterator[Any] = iter(values)

    def filled(visual: Visual | None) -> Visual | None:
        if visual and visual.kind == kind and (visual.value is None or len(values) > empty):
            return visual._replace(value=next(left))
        return visual

    return [each._replace(between=tuple((at, filled(visual)) for at, visual in each.between)) for each in passages]


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"
