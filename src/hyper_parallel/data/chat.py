"""Rendering a chat, and finding the assistant's answers in the text.

Most templates do not mark the answers, and searching for one goes wrong when the user quotes it. So the chat is
rendered a second time with marks around each answer. The marks are believed only if removing them gives the real text.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from hyper_parallel.data.examples import Message
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import ConfigError, DataError

# Unicode reserves these for a program's own use, so they are not in real text.
_START, _END, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARK = re.compile(f"([{_START}{_END}])([0-9]+){_CLOSE}")


class Answer(NamedTuple):
    """A range of characters, which takes in the end token if the template writes one."""

    start: int
    end: int
    has_end_token: bool


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters
        for name in variables:
            if name in reserved or not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
                raise ConfigError(
                    f"data.chat_template_kwargs.{name} is not a variable that can be set in this chat template. "
                    "Check its spelling, or remove it."
                )

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **self._variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise DataError(f"the chat template fails on this chat: {error}") from error

    def find_answers(self, messages: Sequence[Message], text: str, turns: Sequence[int]) -> list[Answer]:
        """Where the messages with the indices `turns` stand in `text`, which is `render(messages)`."""
        marks = self._locate_marks(messages, text, turns)
        answers = []
        for turn in turns:
            start, end = marks.get((_START, turn)), marks.get((_END, turn))
            if start is None and end is not None and turn > 0:
                # The template rewrote how the answer begins, as those that lay out reasoning do.
                prompt = self.render(messages[:turn], add_generation_prompt=True)
                if text.startswith(prompt) and prompt != self.render(messages[:turn]):
                    start = len(prompt)
            if start is None or end is None or start > end:
                raise DataError(
                    f"the chat template rewrites or drops message {turn + 1}, so its tokens cannot be labelled. "
                    "Use data.train_on=last or all, or another data.chat_template."
                )
            end_token = self._end_token.match(text, end)
            answers.append(Answer(start, end_token.end() if end_token else end, end_token is not None))
        return answers

    def _locate_marks(self, messages: Sequence[Message], text: str, turns: Sequence[int]) -> dict[tuple[str, int], int]:
        # Marks around the outer whitespace would shield it from a template that trims, so try inside it too.
        for inside_whitespace in (False, True):
            marked = self.render(
                [
                    _marked(message, turn, inside_whitespace) if turn in turns else message
                    for turn, message in enumerate(messages)
                ]
            )
            found = list(_MARK.finditer(marked))
            positions, removed = {}, 0
            for mark in found:
                positions[mark[1], int(mark[2])] = mark.start() - removed
                removed += len(mark[0])
            if _MARK.sub("", marked) == text and len(positions) == len(found):
                return positions
        return {}

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        """What closes an answer: the first token that the template writes after one, or else the EOS token."""
        sample = self.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _END}])
        tail = sample.partition(_END)[2].strip()
        added_ends = [
            tail.index(token) + len(token)
            for token in self._tokenizer.get_added_vocab()
            if token.strip() and token in tail
        ]
        # A borrowed template's end token may be ordinary text to this tokenizer.
        closing = tail[: min(added_ends)] if added_ends else tail
        closings = filter(None, (closing, closing.partition("\n")[0], self._tokenizer.eos_token))
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, closings)) or '(?!)'})")


def _marked(message: Message, turn: int, inside_whitespace: bool) -> Message:
    content = message["content"]
    answer = content.strip() if inside_whitespace else content
    return message | {"content": content.replace(answer, f"{_START}{turn}{_CLOSE}{answer}{_END}{turn}{_CLOSE}", 1)}
