"""Finding the assistant's answers in the text of a chat.

An answer is what the model has to write: from the end of the generation prompt up to and with the end token.

Most templates do not mark it, and searching for it goes wrong when the user quotes it. Nor is the text of the first
messages always a prefix of the whole, because templates rewrite earlier turns. So the chat is rendered a second time
with marks in its messages, and each answer is found from the marks around it. The marks are believed only if removing
them gives the real text. Without them, prefixes are all there is to go by.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hyper_parallel.data.labelling.examples import Chat
from hyper_parallel.data.labelling.messages import Message
from hyper_parallel.data.labelling.template import HERE, ChatTemplate
from hyper_parallel.errors import DataError

_START, _END, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARK = re.compile(f"[{_START}{_END}][0-9]+{_CLOSE}")
_OPENING_TAG = re.compile(r"<\w+>")
_THOUGHT_TAGS_AT_END = re.compile(r"(</?[\w:]*think>\s*)+\Z")
_SPACE = re.compile(r"\s*")


class Answer(NamedTuple):
    """A range of characters."""

    start: int
    end: int
    has_end_token: bool


class RenderedChat:
    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template, self._chat = template, chat
        self._messages = template.adapted(chat.messages)
        self._marked = [_marked(message, turn) for turn, message in enumerate(self._messages)]
        self.text = self._render(self._messages)
        marked_text = "" if chat.tools else template.guess(self._marked)
        self._marks = _locate_marks(marked_text, self.text)
        if not self._marks:
            with suppress(DataError):
                marked_text = self._render(self._marked)
            self._marks = _locate_marks(marked_text, self.text)
        if not self._marks:
            self._marked = self._messages
        self._known_headers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for turn, message in enumerate(self._messages):
            if message["role"] == "tool" and self._marks and _mark(_END, turn) not in marked_text:
                raise DataError(
                    f"the chat template leaves out the tool result in message {turn + 1}. "
                    "Set data.chat_template to a template that writes tool results."
                )

    def answer(self, turn: int) -> Answer:
        start = self._start_of(turn)
        answer = None if start is None else self._by_marks(turn, start) or self._by_prefix(turn, start)
        calls = self._messages[turn].get("tool_calls", ())
        if answer is None or any(call["function"]["name"] not in self.text[start : answer.end] for call in calls):
            raise DataError(
                f"the chat template rewrites or drops message {turn + 1}, so its tokens cannot be labelled. "
                "Use data.train_on=last or all, or another data.chat_template."
            )
        return answer

    def _start_of(self, turn: int) -> int | None:
        anchor = self._marks.get(_mark(_END, turn - 1))
        known: list[str] = []
        if anchor is not None:
            before, content = self._marked[turn - 1], self._messages[turn]["content"]
            usual = self._template.answer_header
            if before["role"] == "user" and usual and content and self.text.startswith(usual + content, anchor):
                return anchor + len(usual)
            known = self._known_headers[before["role"], before["content"].rpartition(_CLOSE)[2]]
        anchor = anchor or 0
        # Rendering the messages before every answer would take quadratic time, so a chat's headers are reused.
        header = next((header for header in known if self.text.startswith(header, anchor)), None)
        if header is None:
            for header in self._possible_headers(turn):
                known.append(header)
                if self.text.startswith(header, anchor):
                    break
            else:
                return None
        return anchor + len(header)

    def _possible_headers(self, turn: int) -> Iterator[str]:
        """What may stand between the message before and the answer, the likeliest first."""
        context, prompt = self._marked[:turn], None
        with suppress(DataError):
            if context and self._template.answer_header:
                yield (prompt := self._after_anchor(turn, self._render(context, add_generation_prompt=True)))
        # The prompt may open a thought that an earlier answer has lost, or the template may have no prompt.
        with suppress(DataError):
            later = [{"role": "assistant", "content": HERE}, {"role": "user", "content": "Hello"}]
            header, found, _ = self._after_anchor(turn, self._render([*context, *later])).partition(HERE)
            if found:
                yield header
                yield header.rstrip()
        if prompt is not None:  # it may also close a thought that this answer has
            yield _THOUGHT_TAGS_AT_END.sub("", prompt)

    def _by_marks(self, turn: int, start: int) -> Answer | None:
        closing = self._template.any_closing
        if "tool_calls" not in self._messages[turn]:
            end = self._marks.get(_mark(_END, turn), -1)
            if end < start:
                return None
            content = self._messages[turn]["content"]
            if closed := closing.match(self.text, _SPACE.match(self.text, end).end()):  # type: ignore[union-attr]
                return Answer(start, closed.end(), True)
            trailing_space = content[len(content.rstrip()) :]
            return Answer(start, end + len(trailing_space) * self.text.startswith(trailing_space, end), False)
        # Calls cannot carry marks, and their arguments may quote an end token. Theirs is the last before what follows.
        is_last = turn + 1 == len(self._messages)
        text_end = len(self.text.removesuffix(self._template.closing.rest))
        limit = text_end if is_last else self._marks.get(_mark(_START, turn + 1), -1)
        ends = [closed.end() for closed in closing.finditer(self.text, start, limit)] if limit > start else []
        return (
            Answer(start, ends[-1], bool(self._template.closing.text)) if ends and self._template.call_closing else None
        )

    def _by_prefix(self, turn: int, start: int) -> Answer | None:
        anchor, message = self._marks.get(_mark(_END, turn - 1), 0), self._messages[turn]
        rendered = self._render(self._marked[: turn + 1]).removesuffix(self._template.closing.rest)
        expected = self._after_anchor(turn, rendered).rstrip()
        end = anchor + len(expected)
        last_words = [] if "tool_calls" in message else re.findall(r"\w+", message["content"].rpartition(">")[2])[-1:]
        if not self.text.startswith(expected, anchor) or any(word not in self.text[start:end] for word in last_words):
            return None
        closings = self._template.any_closing.finditer(self.text, start, end)
        return Answer(start, max(start, end), any(closed.end() == end for closed in closings))

    def _after_anchor(self, turn: int, rendered: str) -> str:
        """What follows the mark in the message before `turn`, or without that mark, all of `rendered`."""
        anchor = _mark(_END, turn - 1)
        if anchor in self._marks and anchor not in rendered:
            raise DataError(f"the chat template drops message {turn} from a shorter chat.")
        return _MARK.sub("", rendered.partition(anchor)[2] if anchor in self._marks else rendered)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        return self._template.render(messages, self._chat.tools, self._chat.variables, add_generation_prompt)


def _mark(kind: str, turn: int) -> str:
    return f"{kind}{turn}{_CLOSE}"


def _marked(message: Message, turn: int) -> Message:
    """The marks stay inside whitespace, which templates trim, and inside a tag that a template may look for."""
    content = message["content"]
    if "tool_calls" in message or (message["role"] in ("system", "developer") and not content):
        return message
    end = len(content.rstrip())
    if message["role"] == "assistant":  # how an answer begins is the template's to change
        return message | {"content": content[:end] + _mark(_END, turn) + content[end:]} if content else message
    start = min(end, len(content) - len(content.lstrip()))
    if (tag := _OPENING_TAG.match(content, start)) and content.endswith(closing := f"</{tag[0][1:]}", 0, end):
        start, end = tag.end(), end - len(closing)
    parts = (content[:start], _mark(_START, turn), content[start:end], _mark(_END, turn), content[end:])
    return message | {"content": "".join(parts)}


def _locate_marks(marked_text: str, text: str) -> dict[str, int]:
    """The place in `text` of each mark that the template wrote exactly once."""
    if _MARK.sub("", marked_text) != text:
        return {}
    places, removed, found = {}, 0, list(_MARK.finditer(marked_text))
    for mark in found:
        places[mark[0]] = mark.start() - removed
        removed += len(mark[0])
    if len(places) < len(found):
        return {mark: places[mark] for mark, count in Counter(each[0] for each in found).items() if count == 1}
    return places
