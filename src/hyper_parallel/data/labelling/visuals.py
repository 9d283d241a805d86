"""Putting a record's images and videos at their places in its text: its content parts, or else its marks."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from hyper_parallel.data.labelling.content import Kind, Passage, Visual
from hyper_parallel.data.labelling.fields import Fields, list_of
from hyper_parallel.errors import DataError

COLUMNS: dict[Kind, tuple[str, ...]] = {"image": ("images", "image", "image_url"), "video": ("videos", "video")}
MEDIA_COLUMNS = (*COLUMNS["image"], *COLUMNS["video"])
AUDIO_COLUMNS = ("audios", "audio")
_NOTHING: tuple[Any, ...] = (None, "", {}, [])


def with_visuals(passages: Sequence[Passage], first: int, fields: Fields, keys: Container[str]) -> list[Passage]:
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
        is_expected = fields.reading.marks == "always" and kind == "image"
        if not _of_kind(passages, kind) and (values or is_expected or (is_named and fields.reading.marks != "never")):
            passages = [_with_marks_read(passage, kind) for passage in passages]
        if values and passages and not _of_kind(passages, kind):
            fields.reading.events.add("no marks")
            opening = ((0, Visual(kind)),) * len(values)
            passages[first] = passages[first]._replace(between=opening + passages[first].between)
        passages = _filled(passages, kind, values, name)
    return passages


def _values(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and re.match(r'\s*\[\s*["\'\[\]{]', value):  # a table's cell
        value = list_of(value, name)
    is_frames = name == "video" and isinstance(value, list) and not any(isinstance(each, list) for each in value)
    return [each for each in (value if isinstance(value, list) and not is_frames else [value]) if each not in _NOTHING]


def _of_kind(passages: Sequence[Passage], kind: Kind) -> list[Visual]:
    return [visual for passage in passages for visual in passage.visuals if visual.kind == kind]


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
