"""A chat template, and what small trial chats show of its habits."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hyper_parallel.data.labelling.messages import Message
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import ConfigError, DataError

# Unicode reserves these for a program's own use, so they are not in real text.
HERE, _THERE = "\ufdd3", "\ufdd4"

_MOST_FRAMES = 1000
_ARGUMENTS = {"trial_key": "trial_value"}
_TOOL = {
    "name": "trial_tool",
    "description": "trial_description",
    "parameters": {"type": "object", "properties": {"trial_key": {"type": "string", "description": "A key."}}},
}


class Closing(NamedTuple):
    """What a template writes after the words or calls of a chat's last answer."""

    text: str
    """Up to and with the end token, which the model has to learn."""
    rest: str


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._added = {token: number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        self._frames: dict[tuple[str, ...], list[str]] = {}
        for name in variables:
            if name in self._reserved or not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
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
    ) -> str:
        if reserved := self._reserved.intersection(variables or ()):
            raise DataError(f"`chat_template_kwargs` cannot set {min(reserved)!r}.")
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **{**self._variables, **(variables or {})},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(f"the chat template fails on this chat: {error}") from error

    def guess(self, messages: Sequence[Message]) -> str:
        """The text if the template only pastes the contents, as most do for plain chats. It is far quicker to make."""
        roles = tuple(message["role"] for message in messages)
        if roles not in self._frames and len(self._frames) < _MOST_FRAMES:
            self._frames[roles] = self._trial([{"role": role, "content": HERE} for role in roles]).split(HERE)
        if len(frame := self._frames.get(roles, [])) != len(messages) + 1:
            return ""
        return frame[0] + "".join(each["content"] + after for each, after in zip(messages, frame[1:], strict=True))

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` with the arguments of calls in the form that makes this template write them once."""
        if not any("tool_calls" in message for message in messages):
            return list(messages)
        if self._trial_call and "trial_" not in self._trial_call.partition("Hello")[2]:
            raise DataError(
                "this chat has `tool_calls`, which the chat template leaves out, so the model would learn to say "
                "nothing. Set data.chat_template to a template that writes tool calls."
            )
        return list(map(_with_arguments_as_text, messages)) if self._needs_arguments_as_text else list(messages)

    @cached_property
    def writes_tools(self) -> bool:
        return "trial_" in self._trial([_user("Hello")], with_tool=True)

    @cached_property
    def answer_header(self) -> str:
        """What stands between a user's words and the first that the model is asked for."""
        prompted, plain = (self._trial([_user(HERE)], add_generation_prompt=each) for each in (True, False))
        return "" if prompted == plain else prompted.partition(HERE)[2]

    @cached_property
    def closing(self) -> Closing:
        header, _, tail = self._trial([_user(_THERE), _answer(HERE)]).partition(_THERE)[2].partition(HERE)
        ends = self._added_token_ends(tail)
        if not ends:  # a borrowed template's end token may be ordinary text to this tokenizer
            return Closing(tail.strip(), "")
        # Several tokens may close every answer. But if the template always prompts, a header follows them.
        shared = [end for end in ends if self._between_answer_and_user.startswith(tail[:end])]
        always_prompts = self._trial([_user(HERE)]).partition(HERE)[2].strip() == header.strip()
        end = ends[0] if always_prompts or not shared else shared[-1]
        return Closing(tail[:end].lstrip(), tail[end:])

    @cached_property
    def call_closing(self) -> str:
        text = self._trial_call.removesuffix(self.closing.rest).rstrip()
        if self.closing.text and text.endswith(self.closing.text):
            return self.closing.text
        return max((token for token in self._added if text.endswith(token)), key=len, default="")

    @cached_property
    def any_closing(self) -> re.Pattern[str]:
        closing, earlier = self.closing.text, self._between_answer_and_user
        ends = self._added_token_ends(earlier) if closing and closing not in earlier else []
        closings = (
            closing,
            closing.partition("\n")[0],
            earlier[: ends[0]].lstrip() if ends else "",  # some close earlier answers in another way than the last
            self.call_closing,
            self._tokenizer.eos_token,
        )
        return re.compile("|".join(re.escape(each) for each in closings if each) or "(?!)")

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens at which generation should stop: after an answer, and after a call."""
        closings = [self.closing.text, self.call_closing] if self.closing.text else []
        return list(dict.fromkeys(n for each in closings for token, n in self._added.items() if each.endswith(token)))

    @cached_property
    def _between_answer_and_user(self) -> str:
        return self._trial([_user("Hello"), _answer(HERE), _user(_THERE)]).partition(HERE)[2].partition(_THERE)[0]

    @cached_property
    def _trial_call(self) -> str:
        return self._render_call(as_text=self._needs_arguments_as_text)

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Most templates encode the arguments. Others print them as they come, or add them to a string."""
        from_mapping = self._render_call(as_text=False)
        is_wrong = repr(_ARGUMENTS) in from_mapping or _ARGUMENTS["trial_key"] not in from_mapping
        return is_wrong and json.dumps(_ARGUMENTS) in self._render_call(as_text=True)

    def _render_call(self, as_text: bool) -> str:
        call = {"type": "function", "function": {"name": _TOOL["name"], "arguments": _ARGUMENTS}, "id": "trialcall"}
        message = _answer("") | {"tool_calls": [call]}
        return self._trial([_user("Hello"), _with_arguments_as_text(message) if as_text else message], with_tool=True)

    def _trial(self, messages: list[Message], with_tool: bool = False, add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses the chat. It then says why when it meets a real one of that kind."""
        tools = [{"type": "function", "function": _TOOL}] if with_tool else []
        for start in ([], [{"role": "system", "content": "Hello"}]):
            try:
                return self.render([*start, *messages], tools, None, add_generation_prompt)
            except DataError:
                continue
        return ""

    def _added_token_ends(self, text: str) -> list[int]:
        return sorted(
            match.end() for token in self._added if token in text for match in re.finditer(re.escape(token), text)
        )


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _answer(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
