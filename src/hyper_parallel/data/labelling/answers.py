"""Finding the assistant's answers in the text of a chat.

An answer is what the model has to write: from the end of the generation prompt up to and with the end token.

Most templates do not mark it, and searching for it goes wrong when the user quotes it. Nor is the text of the first
messages always a prefix of the whole, because templates rewrite earlier turns. So the chat is rendered a second time
with marks in its messages, and each answer is found from the marks around it. The marks are believed only if removing
them gives the real text. Without them, prefixes are all there is to go by.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hyper_parallel.data.labelling.content import THOUGHT_CLOSING, THOUGHT_OPENING, Passage, split_thought
from hyper_parallel.data.labelling.kinds import Chat
from hyper_parallel.data.labelling.marks import CALL, END, MARK, RESULT, START, locate, mark, marked, marks_in
from hyper_parallel.data.labelling.messages import Message, said
from hyper_parallel.data.labelling.template import HERE, ChatTemplate
from hyper_parallel.data.labelling.written import holds_reasoning, missing_part, texts_of
from hyper_parallel.errors import DataError

_THOUGHT_TAGS_AT_END = re.compile(rf"(({THOUGHT_OPENING}|{THOUGHT_CLOSING})\s*)+\Z")
_EMPTY_THOUGHT = re.compile(rf"\s*(({THOUGHT_OPENING})\s*)?({THOUGHT_CLOSING})\s*")
_SPACE = re.compile(r"\s*")

Span = tuple[int, int]
"""A range of characters."""


class Answer(NamedTuple):
    spans: list[Span]
    """Two, if the template puts the results of its calls before its words."""
    has_end_token: bool
    has_reasoning: bool = True
    """Whether the template wrote all that there is."""


class RenderedChat:
    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template, self._chat, self._messages = template, chat, chat.messages
        if any(message.calls for message in chat.messages) and not template.writes_calls:
            raise DataError(
                "this chat has `tool_calls`, which the chat template leaves out, so the model would learn to say "
                "nothing. Set data.chat_template to a template that writes tool calls."
            )
        self.text = self.as_written = self._render(self._messages)
        if (last := self._messages[-1]).role == "assistant":
            self.text += (template.call_closing if last.makes_calls else template.closing).missing
        self._known_headers: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        self._lost: dict[int, str] = {}
        self._place_marks()
        for turn, lost in self._lost.items():
            if self._messages[turn].role == "tool" or lost[0] == RESULT:
                raise DataError(
                    f"the chat template leaves out the tool result in message {turn + 1}. "
                    "Set data.chat_template to a template that writes tool results."
                )

    @property
    def lacks_context(self) -> bool:
        """Whether the template left out some of a message. Of an answer that is trained on, that is an error."""
        return bool(self._lost)

    def answer(self, turn: int) -> Answer:
        self._check_written(turn)
        start = self._start_of(turn)
        answer = None if start is None else self._by_marks(turn, start) or self._by_prefix(turn, start)
        if start is None or answer is None:
            raise _unlabellable(turn, "its tokens cannot be told from the others")
        text = "\n".join(self.text[first:end] for first, end in answer.spans)
        self._check_written(turn, text)
        if holds_reasoning(self._messages[turn], text):
            return answer
        # The model would have thought here, so the empty thought that stands in for that is the template's.
        (_, end), *rest = answer.spans
        empty = _EMPTY_THOUGHT.match(self.text, start, end)
        return Answer([(empty.end() if empty else start, end), *rest], answer.has_end_token, has_reasoning=False)

    def whole(self, turn: int) -> Answer:
        """For an answer that is trained on along with all the rest, and so need not be found."""
        message = self._messages[turn]
        if message.words.masked or message.reasoning.masked:
            return self.answer(turn)
        self._check_written(turn, self.text)
        return Answer([(0, len(self.text))], True, holds_reasoning(message, self.text))

    def masked(self, turn: int, answer: Answer) -> Iterator[Span]:
        """The stretches of a message that it marks as not to be trained on."""
        message, within = self._messages[turn], (answer.spans[0][0], answer.spans[-1][1])
        if message.reasoning.masked and answer.has_reasoning:
            found = self.text.find(message.reasoning.text.strip(), *within)
            yield from self._located(turn, message.reasoning, found + len(message.reasoning.text.strip()), within)
        if message.words.masked:
            yield from self._located(turn, message.words, self._places.get(mark(END, turn), 0), within)

    def untrained(self, turn: int) -> Iterator[Span]:
        """What to leave out of a message that is no answer to train on, when all other text is trained on."""
        message = self._messages[turn]
        if message.role == "assistant":
            yield from self.answer(turn).spans
        elif turn not in self._lost:
            words = message.words
            if message.is_trained is False:
                words = words._replace(masked=((0, len(words.text)),))
            start, end = (self._places.get(mark(each, turn), 0) for each in (START, END))
            if not words.between:
                yield from self._located(turn, words, end, (0, len(self.text)))
            elif words.masked and not words.has_trained_text and start < end:
                yield start, end
            else:  # the template may have written something between the parts
                for piece in filter(None, (words.text[slice(*each)].strip() for each in words.masked)):
                    if self.text.count(piece, start, end) != 1:
                        raise _unlabellable(turn, "the part that is not to be trained on cannot be found")
                    yield (found := self.text.find(piece, start, end)), found + len(piece)

    def _located(self, turn: int, passage: Passage, place: int, within: Span) -> Iterator[Span]:
        """The masked ranges of a passage that ends at `place`, less its trailing space."""
        if not passage.masked:
            return
        text, words = self.text, passage.text.strip()
        first, shift = place - len(words), place - len(passage.text.rstrip())
        is_verbatim = first >= 0 and text.startswith(words, first)
        for start, end in passage.masked:
            piece = passage.text[start:end]
            if is_verbatim and start + shift >= within[0] and text.startswith(piece, start + shift):
                yield start + shift, end + shift
            elif is_verbatim:  # the template trimmed the passage
                yield max(start + shift, first), min(end + shift, place)
            elif text.count(piece.strip(), *within) == 1:
                yield (found := text.find(piece.strip(), *within)), found + len(piece.strip())
            elif piece.strip() and (piece.strip() in text[slice(*within)] or piece != passage.text[: len(piece)]):
                raise _unlabellable(turn, "the part that is not to be trained on cannot be found")

    def _place_marks(self) -> None:
        """Marks in answers may change how a template treats them, so the second try has none."""
        for with_answers in (True, False):
            pairs = [marked(message, turn, with_answers) for turn, message in enumerate(self._messages)]
            self._marked, self._marks = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            is_plain = not self._chat.tools and not any(
                each.calls or each.others or each.words.between for each in self._messages
            )
            places = locate(self._template.guess(self._marked), self.as_written) if is_plain else None
            with suppress(DataError):
                if places is None:
                    places = locate(marked_text := self._render(self._marked), self.as_written)
                    self._lost = self._lost_marks(marks_in(marked_text)) if with_answers else self._lost
            if places is not None:
                self._places = places
                return
        self._marked, self._places = self._messages, {}
        if turns := [turn for turn, message in enumerate(self._messages) if message.results]:
            raise _unlabellable(turns[0], "its `tool_responses` cannot be told from the answer")

    def _lost_marks(self, written: set[str]) -> dict[int, str]:
        """For each message that the template does not write in full, a mark that shows it."""
        lost = {}
        for turn, message in enumerate(self._messages):
            is_only_thought = message.role == "assistant" and not split_thought(message.content)[2].strip()
            names_calls = bool(message.calls) and self._template.writes_names_of_calls
            needed = RESULT + CALL * names_calls + END * (not is_only_thought)
            if absent := [each for each in self._marks[turn] if each[0] in needed and each not in written]:
                lost[turn] = absent[-1]
        return lost

    def _check_written(self, turn: int, text: str | None = None) -> None:
        message = self._messages[turn]
        if lost := self._lost.get(turn):
            calls = {mark(CALL, turn, item): item for item in range(len(message.calls))}
            words = "its words" + ", which stand beside a call" * bool(calls)
            raise _unlabellable(turn, f"it lacks {f'its call {calls[lost] + 1}' if lost in calls else words}")
        if text is not None and (part := missing_part(message, text)):
            raise _unlabellable(turn, f"it lacks {part}")

    def _anchor(self, turn: int) -> str | None:
        """The last mark before an answer. Templates reorder the results of calls, and may put words after them."""
        first = turn - 1
        while first > 0 and self._messages[first].role == "tool":
            first -= 1
        if first == turn - 1 and self._messages[first].role == "user" and (end := mark(END, first)) in self._places:
            return end
        marks = [each for marks in self._marks[max(first, 0) : turn] for each in marks if each[0] != CALL]
        return max(
            reversed([each for each in marks if each in self._places]), key=self._places.__getitem__, default=None
        )

    def _start_of(self, turn: int) -> int | None:
        known: list[str] = []
        place = 0
        if anchor := self._anchor(turn):
            place, before, content = self._places[anchor], self._marked[turn - 1], self._messages[turn].content
            usual = "" if self._chat.variables else self._template.answer_header
            if before.role == "user" and usual and content and self.text.startswith(usual + content, place):
                return place + len(usual)
            after_mark = before.content.partition(anchor)[2] if anchor in before.content else anchor[0]
            known = self._known_headers[before.role, after_mark]
        # Rendering the messages before every answer would take quadratic time, so a chat's headers are reused.
        header = next((header for header in known if self.text.startswith(header, place)), None)
        if header is None:
            for header in self._possible_headers(turn):
                known.append(header)
                if self.text.startswith(header, place):
                    break
            else:
                return None
        return place + len(header)

    def _possible_headers(self, turn: int) -> Iterator[str]:
        """What may stand between the message before and the answer, the likeliest first."""
        context, prompt = self._marked[:turn], None
        with suppress(DataError):
            if context and self._template.answer_header:
                yield (prompt := self._after_anchor(turn, self._render(context, add_generation_prompt=True)))
        # The prompt may open a thought that an earlier answer has lost, or the template may have no prompt.
        with suppress(DataError):
            name = {key: value for key, value in self._messages[turn].others.items() if key == "name"}
            later = [said("assistant", HERE)._replace(others=name), said("user", "Hello")]
            header, found, _ = self._after_anchor(turn, self._render([*context, *later])).partition(HERE)
            if found:
                yield header
                yield header.rstrip()
        if prompt is not None:  # it may also close a thought that this answer has
            yield _THOUGHT_TAGS_AT_END.sub("", prompt)

    def _by_marks(self, turn: int, start: int) -> Answer | None:
        message, words_end = self._messages[turn], self._places.get(mark(END, turn), -1)
        if words_end >= start and not message.makes_calls and not message.results:
            return self._words(turn, start, words_end)
        limit = self._start_of_next(turn)
        closing = self._template.result_opening if message.results else self._template.any_closing
        last_call = self._places.get(mark(CALL, turn, len(message.calls) - 1), -1)
        ends = [closed.end() for closed in closing.finditer(self.text, max(start, last_call), max(start, limit))]
        if not ends or (message.calls and not self._template.call_closing.text):
            return None
        # The end of a call cannot carry a mark. If the message quotes an end token, its own is the last one.
        is_first = last_call >= start and not any(map(closing.search, texts_of(message)))
        spans = [(start, ends[0 if is_first else -1])]
        if words_end > limit:
            words = message.content.strip()
            if not self.text.endswith(words, limit, words_end):
                words = split_thought(words)[2].strip()
            spans += self._words(turn, max(limit, words_end - len(words)), words_end).spans
        return Answer(spans, bool(self._template.closing.text))

    def _words(self, turn: int, start: int, end: int) -> Answer:
        if closed := self._template.any_closing.match(self.text, _SPACE.match(self.text, end).end()):  # type: ignore[union-attr]
            return Answer([(start, closed.end())], True)
        content = self._messages[turn].content
        trailing_space = content[len(content.rstrip()) :]
        return Answer([(start, end + len(trailing_space) * self.text.startswith(trailing_space, end))], False)

    def _start_of_next(self, turn: int) -> int:
        """Of the first text after an answer's start that the model is given. It is -1 if that is not known."""
        if self._messages[turn].results:
            return self._places.get(mark(RESULT, turn), -1)
        if turn + 1 == len(self._messages):
            return len(self.text.removesuffix(self._template.closing.rest))
        end = turn + 2
        while end < len(self._messages) and self._messages[end - 1].role == self._messages[end].role == "tool":
            end += 1
        marks = [each for marks in self._marks[turn + 1 : end] for each in marks if each[0] in (START, RESULT)]
        is_given = self._messages[turn + 1].role != "assistant"
        return min((self._places.get(each, -1) for each in marks if is_given), default=-1)

    def _by_prefix(self, turn: int, start: int) -> Answer | None:
        if self._messages[turn].results:
            return None
        place = self._places.get(self._anchor(turn) or "", 0)
        rendered = self._render(self._marked[: turn + 1]).removesuffix(self._template.closing.rest)
        expected = self._after_anchor(turn, rendered).rstrip()
        if not self.text.startswith(expected, place):
            return None
        end = max(start, place + len(expected))
        if self._template.closing.missing:
            return self._words(turn, start, end)
        closings = self._template.any_closing.finditer(self.text, start, end)
        return Answer([(start, end)], any(closed.end() == end for closed in closings))

    def _after_anchor(self, turn: int, rendered: str) -> str:
        """What follows the last mark before `turn`, or without such a mark, all of `rendered`."""
        if (anchor := self._anchor(turn)) and anchor not in rendered:
            raise DataError(f"the chat template drops message {turn} from a shorter chat.")
        return MARK.sub("", rendered.partition(anchor)[2] if anchor else rendered)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        return self._template.render(messages, self._chat.tools, self._chat.variables, add_generation_prompt)


def _unlabellable(turn: int, reason: str) -> DataError:
    return DataError(
        f"the chat template rewrites or drops message {turn + 1}: as it is written, {reason}. "
        "Split the message, use data.train_on=last, or set data.chat_template to another template."
    )
