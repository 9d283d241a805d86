"""A chat template, and what small trial chats show of its habits."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import jinja2

from hyper_parallel.data.labelling.content import Passage
from hyper_parallel.data.labelling.form import Form
from hyper_parallel.data.labelling.kinds import Chat
from hyper_parallel.data.labelling.messages import Message, ToolCall, said
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import ConfigError, DataError

# Unicode reserves these for a program's own use, so they are not in real text.
HERE, _THERE = "\ufdd3", "\ufdd4"

_MOST_FRAMES = 1000
_ARGUMENTS = {"trial_key": "trial_value"}
_TOOL: dict[str, Any] = {
    "name": "trial_tool",
    "description": "trial_description",
    "parameters": {"type": "object", "properties": {"trial_key": {"type": "string", "description": "A key."}}},
}
_CALLING = Message("assistant", calls=(ToolCall(_TOOL["name"], _ARGUMENTS, {"id": "trialcall"}),))
_RESULT = said("tool", HERE)._replace(others={"name": _TOOL["name"], "tool_call_id": "trialcall"})


class Closing(NamedTuple):
    """What a template writes after the words or calls of a chat's last answer."""

    text: str
    """Up to and with the end token, which the model has to learn."""
    rest: str
    missing: str = ""
    """The end token, if the template only writes it to open the next message."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any], processor: Any = None) -> None:
        """With a stock `processor`, its template is used in place of the tokenizer's."""
        self._tokenizer, self._variables, self._processor = tokenizer, variables, processor
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._added = {token: number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        self._frames: dict[tuple[str, ...], list[str]] = {}
        sources = (processor or tokenizer).chat_template
        self._apply = tokenizer.apply_chat_template
        if processor:
            sources = sources if isinstance(sources, str) else sources["default"]
            self._apply = partial(self._apply, chat_template=sources)
        source = sources if isinstance(sources, str) else " ".join(sources.values())
        self._words = frozenset(re.findall(r"\w+", source))
        self._names = _names_in(source)
        self._is_read: dict[tuple[str, str], bool] = {}
        for name in variables:
            if name in self._reserved or name not in self._names:
                raise ConfigError(
                    f"data.chat_template_kwargs.{name} is not a variable that can be set in this chat template. "
                    "Check its spelling, or remove it."
                )

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
        form: Form | None = None,
    ) -> str:
        if reserved := self._reserved.intersection(variables or ()):
            raise DataError(f"`chat_template_kwargs` cannot set {min(reserved)!r}.")
        written = list(map((form or self._form).written, messages))
        # A processor may have another template for videos, as SmolVLM's does.
        has_video = self._processor and any(each.kind == "video" for m in messages for each in m.words.visuals)
        try:
            return (self._processor.apply_chat_template if has_video else self._apply)(
                written,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **{**self._variables, **(variables or {})},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(f"the chat template fails on this chat: {error}") from error

    def guess(self, messages: Sequence[Message]) -> str:
        """The text if the template only pastes the contents, as most do for plain chats. It is far quicker to make."""
        roles = tuple(message.role for message in messages)
        if roles not in self._frames and len(self._frames) < _MOST_FRAMES:
            self._frames[roles] = self._trial([said(role, HERE) for role in roles]).split(HERE)
        if len(frame := self._frames.get(roles, [])) != len(messages) + 1:
            return ""
        return frame[0] + "".join(each.content + after for each, after in zip(messages, frame[1:], strict=True))

    def unread_fields(self, chat: Chat, text: str) -> Iterator[str]:
        """The chat's own keys and variables that leave no trace in `text`. Each is tried when it is first met."""
        yield from (f"{name!r:.60} in 'chat_template_kwargs'" for name in chat.variables if name not in self._names)
        for message in chat.messages:
            for key in message.others:
                if key in self._words and (message.role, key) not in self._is_read:
                    without = [
                        each._replace(others={name: value for name, value in each.others.items() if name != key})
                        if each.role == message.role
                        else each
                        for each in chat.messages
                    ]
                    self._is_read[message.role, key] = True
                    with suppress(DataError):
                        self._is_read[message.role, key] = self.render(without, chat.tools, chat.variables) != text
                if not self._is_read.get((message.role, key)):
                    yield f"a message's {key!r:.60}"
            for key in (key for call in message.calls for key in call.others):
                if key not in self._words or not self._form.passes_on(key):
                    yield f"a call's {key!r:.60}"

    @cached_property
    def writes_calls(self) -> bool:
        return not self._trial_call or "trial_" in self._trial_call.partition("Hello")[2]

    @cached_property
    def writes_names_of_calls(self) -> bool:
        """Kimi's writes a call's id instead, which holds the name."""
        return _TOOL["name"] in self._trial_call.partition("Hello")[2]

    @cached_property
    def writes_tools(self) -> bool:
        return "trial_" in self._trial([_user("Hello")], with_tool=True)

    @cached_property
    def answer_header(self) -> str:
        """What stands between a user's words and the first that the model is asked for."""
        prompted, plain = (self._trial([_user(HERE)], add_generation_prompt=each) for each in (True, False))
        always_prompts = self.closing.rest.strip() and plain.endswith(self.closing.rest)
        return prompted.partition(HERE)[2] if prompted != plain or always_prompts else ""

    @cached_property
    def closing(self) -> Closing:
        header, _, tail = self._trial([_user(_THERE), _answer(HERE)]).partition(_THERE)[2].partition(HERE)
        ends = self._added_token_ends(tail)
        # As in GLM, the model may stop by handing over to the next role. A token that opens every turn names none.
        marker = "" if tail.strip() else self._marker_at_start(self._between_answer_and_user.removeprefix(tail))
        if marker and (marker.strip() == self._tokenizer.eos_token or not header.lstrip().startswith(marker.strip())):
            return Closing(marker.strip(), "", missing=marker)
        if not ends:  # a borrowed template's end token may be ordinary text to this tokenizer
            return Closing(tail.strip(), "")
        # Several tokens may close every answer. But if the template always prompts, a header follows them.
        shared = [end for end in ends if self._between_answer_and_user.startswith(tail[:end])]
        after_user = self._trial([_user(HERE)]).partition(HERE)[2]
        end = shared[-1] if shared else ends[0]
        if after_user.strip() == header.strip() or end < ends[-1]:
            closes_user = self._added_token_ends(after_user)[:1] if tail.endswith(after_user) else []
            if closes_user:
                end = len(tail) - len(after_user) + closes_user[0]
            elif after_user.strip() == header.strip():
                end = ends[0]
        return Closing(tail[:end].lstrip(), tail[end:])

    @cached_property
    def call_closing(self) -> Closing:
        if self.closing.missing:
            answered = self._trial([_user("Hello"), _CALLING, _RESULT], with_tool=True)
            marker = self._marker_at_start(answered.removeprefix(self._trial_call)) or self.closing.missing
            return Closing(marker.strip(), "", missing=marker)
        twice = self._trial([_user("Hello"), _CALLING._replace(calls=2 * _CALLING.calls)], with_tool=True)
        text = (twice or self._trial_call).removesuffix(self.closing.rest).rstrip()  # some close only several calls
        if self.closing.text and text.endswith(self.closing.text):
            return self.closing
        return Closing(self._token_at_end(text), "")

    @cached_property
    def any_closing(self) -> re.Pattern[str]:
        closing, earlier = self.closing.text, self._between_answer_and_user
        ends = self._added_token_ends(earlier) if closing and closing not in earlier else []
        other = earlier[: ends[0]].lstrip() if ends else ""  # some close earlier answers in another way than the last
        opens_user = self._trial([_user(HERE)]).partition(HERE)[0].rstrip().endswith(other)
        closings = (
            closing,
            closing.partition("\n")[0],
            "" if opens_user else other,
            self.call_closing.text,
            self._tokenizer.eos_token,
        )
        return re.compile("|".join(re.escape(each) for each in closings if each) or "(?!)")

    @cached_property
    def result_opening(self) -> re.Pattern[str]:
        """The token at which the model stops for the results that a message holds itself."""
        answered = _CALLING._replace(others={"tool_responses": [{"name": HERE, "response": "Hello"}]})
        before = self._trial([_user("Hello"), answered], with_tool=True).partition(HERE)[0]
        up_to_token = before[: max(self._added_token_ends(before), default=0)]
        return re.compile(re.escape(self._token_at_end(up_to_token)) or "(?!)")

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens at which generation should stop: after an answer, and after a call."""
        closings = [self.closing.text, self.call_closing.text] if self.closing.text else []
        return list(dict.fromkeys(n for each in closings for token, n in self._added.items() if each.endswith(token)))

    @cached_property
    def _between_answer_and_user(self) -> str:
        return self._trial([_user("Hello"), _answer(HERE), _user(_THERE)]).partition(HERE)[2].partition(_THERE)[0]

    @cached_property
    def _trial_call(self) -> str:
        return self._trial([_user("Hello"), _CALLING], with_tool=True)

    @cached_property
    def _form(self) -> Form:
        """Each choice is the usual one, unless only another makes the template write what it is given."""

        def text(form: Form, *answers: Message) -> str:
            with_tool = any(answer.calls for answer in answers)
            return self._trial([_user(_THERE), *answers], with_tool, form=form).partition(_THERE)[2]

        def writes_call(form: Form) -> bool:
            written = text(form, _CALLING)
            return "trial_value" in written and (repr(_ARGUMENTS) not in written or json.dumps(_ARGUMENTS) in written)

        def reads_parts(role: str) -> bool:
            messages = [Message(role, Passage(_THERE + HERE, (), ((1, None),))), *[_user("Hello")] * (role != "user")]
            written = self._trial(messages, form=form._replace(roles_with_parts=(role,)))
            return bool(re.search(rf"{_THERE}\s*{HERE}", written))

        def first(works: Callable[[Form], bool], *changes: dict[str, Any]) -> Form:
            return next(filter(works, (form._replace(**change) for change in ({}, *changes))), form)

        form = Form(self._words)
        form = first(lambda form: HERE in text(form, _answer(HERE)), {"words_as_part": True})
        form = form._replace(roles_with_parts=tuple(filter(reads_parts, ("system", "user"))))
        thinking = _answer("Hello")._replace(reasoning=Passage(HERE))
        if "thinking" in self._words:
            form = first(lambda form: HERE in text(form, thinking), {"reasoning_as_part": True})
        as_text, as_none = {"arguments_as_text": True}, {"no_words_as_none": "always"}
        form = first(writes_call, as_text, as_none, as_text | as_none)
        sparse, wordless = form._replace(no_words_as_none="if absent"), _CALLING._replace(has_content=False)
        short, long = (text(each, wordless).partition(_TOOL["name"]) for each in (sparse, form))
        if form.no_words_as_none == "never" and len(short[0]) < len(long[0]) and short[1:] == long[1:]:
            form = sparse  # or the model would learn to write an empty message before its calls
        roles = [{"result_role": role} for role in ("environment", "observation", "ipython") if role in self._words]
        return first(lambda form: HERE in text(form, _CALLING, _RESULT), *roles) if roles else form

    def _trial(
        self,
        messages: list[Message],
        with_tool: bool = False,
        add_generation_prompt: bool = False,
        form: Form | None = None,
    ) -> str:
        """Empty if the template refuses the chat. It then says why when it meets a real one of that kind."""
        tools = [{"type": "function", "function": _TOOL}] if with_tool else []
        for start in ([], [said("system", "Hello")]):
            with suppress(DataError):
                return self.render([*start, *messages], tools, None, add_generation_prompt, form)
        return ""

    def _token_at_end(self, text: str) -> str:
        return max((token for token in self._added if text.endswith(token)), key=len, default="")

    def _marker_at_start(self, text: str) -> str:
        """The added token that `text` begins with, and the space before it."""
        words = text.lstrip()
        token = max((token for token in self._added if words.startswith(token)), key=len, default="")
        return token and text[: len(text) - len(words)] + token

    def _added_token_ends(self, text: str) -> list[int]:
        return sorted(
            match.end() for token in self._added if token in text for match in re.finditer(re.escape(token), text)
        )


def _names_in(source: str) -> frozenset[str]:
    """Those of its code, as opposed to the words of its strings and comments."""
    try:
        return frozenset(text for _, kind, text in jinja2.Environment().lex(source) if kind == "name")
    except jinja2.TemplateSyntaxError:  # which is reported if a chat needs the template
        return frozenset(re.findall(r"\w+", source))


def _user(content: str) -> Message:
    return said("user", content)


def _answer(content: str) -> Message:
    return said("assistant", content)
