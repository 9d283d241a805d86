"""Replacing the marks in a document's text by what the processor writes, and finding that again among its tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.config import DataConfig
from hyper_parallel.data.documents import Stretch
from hyper_parallel.data.labelling.content import Passage, Visual
from hyper_parallel.data.labelling.kinds import Chat, Completion, Text
from hyper_parallel.data.labelling.messages import Message
from hyper_parallel.data.labelling.visuals import visuals_of
from hyper_parallel.data.media.items import Item, Reference
from hyper_parallel.data.media.processor import MarkEdit, MediaProcessor
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import DataError


@dataclass(frozen=True, eq=False)
class Expanded:
    text: str
    edits: Sequence[MarkEdit] = ()
    items: Sequence[Item] = field(default=(), repr=False)

    def moved(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Ranges of characters, from before the marks were replaced."""

        def place(before: int) -> int:
            return before + sum(len(text) - (end - start) for start, end, text in self.edits if end <= before)

        return [(place(start), place(end)) for start, end in ranges]


class Expander:
    def __init__(self, processor: MediaProcessor, tokenizer: Tokenizer, data: DataConfig) -> None:
        self.processor, stock = processor, processor.stock
        self.template_owner = stock if stock.chat_template and not data.chat_template else None
        self.is_streamed = False
        added = tokenizer.get_added_vocab()
        self._added = frozenset(added.values())
        # Without a video it need not work on one, but its token still means one to the model.
        marks = {processor.mark("image"), str(getattr(stock, "video_token", None))} & added.keys()
        self._reserved = {token: n for token, n in added.items() if token in marks or n in self._placeholders}
        self._last: tuple[Record | None, list[tuple[Visual, Reference]]] = None, []
        self.adds_bos = True
        """Whether the processor lets the tokenizer put BOS before a chat that has none."""
        with suppress(Exception):  # some take no text without an image
            self.adds_bos = int(stock(text=["a"])["input_ids"][0][0]) == tokenizer.bos_token_id

    def with_marks(self, passage: Passage) -> str:
        """For a text that no template writes."""
        return "".join(part if isinstance(part, str) else self.processor.written(part.kind) for part in passage.parts)

    def expanded(self, text: str, example: Text | Completion | Chat, record: Record) -> Expanded:
        visuals = visuals_of(example)
        marks = "".join(self.processor.mark(visual.kind) for visual in visuals)  # a mark may be several tokens
        given = [message.content for message in example.messages] if isinstance(example, Chat) else []
        for token in self._reserved:
            if text.count(token) > marks.count(token) or any(token in content for content in given):
                raise DataError(
                    f"this record's text has {token}, which is the model's token for an image or a video. Remove it. "
                    "The place of an image is a content part, or the mark <image> in a prompt."
                )
        if not visuals:
            return Expanded(text)
        if isinstance(example, Chat):
            _check_order_of_results(example.messages)
        return Expanded(*self.processor.expand(text, [self._reference(visual, record) for visual in visuals]))

    def stretches(self, tokens: NDArray[np.int32], items: Sequence[Item]) -> list[Stretch]:
        def is_special(place: int) -> bool:
            return 0 <= place < len(tokens) and tokens[place] in self._added and tokens[place] not in self._placeholders

        stretches = []
        for start, item in zip(self.processor.starts(tokens, items) if items else (), items, strict=True):
            opening, length = item["span"][0], item["span"][1] - item["span"][0]
            # Where the processor opens it with nothing, the template may.
            whole = -min(start, opening or int(is_special(start - 1))), length + is_special(start + length)
            stretches.append(Stretch(start, length, whole, self.processor.media(item).key, item))
        return stretches

    def refuse_placeholders(self, ids: Sequence[int]) -> None:
        if found := {*self._reserved.values()}.intersection(ids):
            raise DataError(
                f"the token {min(found)} stands for an image or a video, which given tokens cannot have. "
                "Give the record as messages."
            )

    @property
    def _placeholders(self) -> frozenset[int]:
        return self.processor.placeholder_ids("image")

    def _reference(self, visual: Visual, record: Record) -> Reference:
        """The answers of a pair have the same images, which are read once."""
        last = self._last = self._last if self._last[0] is record else (record, [])
        if reference := next((reference for known, reference in last[1] if known == visual), None):
            return reference
        if visual.kind == "image":
            reference = self.processor.image(visual.value, record, self.is_streamed)
        else:
            reference = self.processor.video(visual.value, record, visual.fps, self.is_streamed)
        last[1].append((visual, reference))
        return reference


def _check_order_of_results(messages: Sequence[Message]) -> None:
    """Some templates sort results by their calls, and the images would then change places."""
    calls: list[Any] = []
    before = -1
    for message in messages:
        if message.role == "assistant":
            calls, before = [call.others.get("id") for call in message.calls], -1
        elif message.words.visuals and (own := message.others.get("tool_call_id")) and own in calls:
            if calls.index(own) < before:
                raise DataError("tool results with images should come in the order of their calls. Sort them.")
            before = calls.index(own)
