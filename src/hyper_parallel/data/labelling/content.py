"""A message's text, from a string or from typed parts, with the stretches that are marked as not to be trained on."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from hyper_parallel.data.labelling.fields import Fields, list_of, mapping_of, truth_of
from hyper_parallel.errors import DataError

THOUGHT_OPENING = r"<[\w:]*think>|\[THINK\]|<\|channel>thought"
THOUGHT_CLOSING = r"</[\w:]*think>|\[/THINK\]|<channel\|>"
_OPENING, _CLOSING = re.compile(THOUGHT_OPENING), re.compile(THOUGHT_CLOSING)
_FIRST_TAG = re.compile(r"\s*<(\w+)>")

_WORDS, _REASONING = ("text", "input_text", "output_text"), ("reasoning", "thinking")
_CALLS = ("tool_call", "tool_use")
_MEDIA = re.compile("(input_)?(image|video|audio)(_url)?")
AUDIO_REFUSED = "Audio cannot be trained on, only text, images and videos."

Kind = Literal["image", "video"]
COLUMNS: dict[Kind, tuple[str, ...]] = {"image": ("images", "image", "image_url"), "video": ("videos", "video")}
MEDIA_COLUMNS = (*COLUMNS["image"], *COLUMNS["video"])
AUDIO_COLUMNS = ("audios", "audio")


class Visual(NamedTuple):
    """An image or a video."""

    kind: Kind
    value: Any = None
    """As the record has it, such as a path or a list of frames. None until a column has filled this place."""
    fps: Any = None


class Passage(NamedTuple):
    text: str = ""
    masked: tuple[tuple[int, int], ...] = ()
    """Ranges of characters that are only context."""
    between: tuple[tuple[int, Visual | None], ...] = ()
    """What stands before some of the characters, in order. None only ends a part, which templates may trim."""

    @classmethod
    def of(cls, parts: Sequence[tuple[str, bool]]) -> "Passage":
        """Each part is a text, and whether it is trained on."""
        ranges = itertools.pairwise(itertools.accumulate((len(text) for text, _ in parts), initial=0))
        masked = (each for each, (text, is_trained) in zip(ranges, parts, strict=True) if text and not is_trained)
        return cls("".join(text for text, _ in parts), tuple(masked))

    @property
    def visuals(self) -> list[Visual]:
        return [visual for _, visual in self.between if visual]

    @property
    def parts(self) -> list[str | Visual]:
        parts: list[str | Visual | None] = []
        done = 0
        for place, visual in self.between:
            parts += [self.text[done:place], visual]
            done = place
        return list(filter(None, [*parts, self.text[done:]])) or [""]

    @property
    def has_trained_text(self) -> bool:
        return len(self.text) > sum(end - start for start, end in self.masked)


class Content(NamedTuple):
    words: Passage = Passage()
    reasoning: Passage = Passage()
    calls: tuple[Any, ...] = ()
    """As they were written."""


def content_of(value: Any, message: Fields, field: str) -> Content:
    if not isinstance(value, list):
        return Content(Passage(message.as_text(value, field)))
    words: list[tuple[str, bool]] = []
    reasoning: list[tuple[str, bool]] = []
    between: list[tuple[int, Visual | None]] = []
    calls, has_words = [], False
    for raw in value:
        part = Fields(raw if isinstance(raw, dict) else {"text": raw}, message.reading, "a content part's ")
        kind = part.take("type") or "text"
        if kind in _CALLS:
            calls.append(_call_in(part, raw))
            continue
        if media := _MEDIA.fullmatch(str(kind)):
            between.append((sum(len(text) for text, _ in words), _visual_in(part, media[2])))
            continue
        if kind == "tool_result":
            raise DataError("`tool_result` parts are not supported. Give each result a message with the role tool.")
        if kind not in _WORDS + _REASONING or (text := part.take("text", "value", "content", *_REASONING)) is None:
            raise DataError(f"`{field}` should be text, images or videos, but has the part {raw!r:.60}.")
        text = part.as_text(text, field)
        if words and kind in _WORDS and message.reading.marks == "always":
            between.append((sum(len(text) for text, _ in words), None))
        (words if kind in _WORDS else reasoning).append((text, part.take_training_mark() is not False))
        has_words |= kind in _WORDS and bool(text.strip())
        if text and (calls or (kind in _REASONING and has_words)):
            raise DataError(
                f"the parts of `{field}` should come as a chat template writes them: reasoning, words, then calls. "
                "Split the message."
            )
        part.leave_rest()
    return Content(Passage.of(words)._replace(between=tuple(between)), Passage.of(reasoning), tuple(calls))


def _visual_in(part: Fields, kind: str) -> Visual:
    if kind == "audio":
        raise DataError(f"this record has a part of the type {part.peek('type')}. {AUDIO_REFUSED} Remove it.")
    value = part.take(kind, f"{kind}_url", "url", "path", "base64", "value", "source")
    if isinstance(value, dict) and not value.keys().isdisjoint(("url", "data")):  # OpenAI's and Anthropic's
        value = value.get("url") or value.get("data")
    visual = Visual("image", value or None) if kind == "image" else Visual("video", value or None, part.take("fps"))
    part.leave_rest()
    return visual


def is_typed_parts(value: Any) -> bool:
    """Whether a tool's result is content, as opposed to a list that the tool returned."""
    if not isinstance(value, list) or not all(isinstance(part, dict) and "type" in part for part in value):
        return False
    kinds = [str(part["type"]) for part in value]
    return bool(kinds) and (all(kind in _WORDS for kind in kinds) or any(map(_MEDIA.fullmatch, kinds)))


def with_details(passage: Passage, message: Fields, *names: str) -> Passage:
    """Axolotl's ranges of characters, which include their ends. What none of them says to train on is context."""
    if not (name := message.filled(names)):
        return passage
    masked, done = [], 0
    details = [mapping_of(each, name) for each in list_of(message.take(name), name)]
    ranges: list[Any] = [
        (each.get("begin_offset"), each.get("end_offset"), truth_of(each.get("train"))) for each in details
    ]
    if any(type(first) is not int or type(last) is not int or mark is None for first, last, mark in ranges):
        raise DataError(f"each entry of `{name}` needs `begin_offset`, `end_offset` and `train`.")
    for first, last in sorted((first, last) for first, last, mark in ranges if mark):
        masked.append((done, min(first, len(passage.text))))
        done = max(done, last + 1)
    masked.append((done, len(passage.text)))
    return passage._replace(masked=passage.masked + tuple((start, end) for start, end in masked if start < end))


def split_thought(text: str) -> tuple[str, str, str]:
    """What stands before, in and after reasoning that is written into an answer. The prompt may have opened it."""
    if closing := _CLOSING.search(text):
        *before, thought = _OPENING.split(text[: closing.start()], maxsplit=1)
        return "".join(before), thought, text[closing.end() :]
    if tag := _FIRST_TAG.match(text):
        thought, _, after = text[tag.end() :].partition(f"</{tag[1]}>")
        if after.strip():
            return "", thought, after
    return "", "", text


def _call_in(part: Fields, raw: dict[str, Any]) -> dict[str, Any]:
    """LlamaFactory has the call as the part's value, and Anthropic has its fields in the part."""
    others = {key: value for key, value in raw.items() if key not in ("type", "value")}
    return others if part.peek("value") is None else others | mapping_of(part.peek("value"), "a tool call")
