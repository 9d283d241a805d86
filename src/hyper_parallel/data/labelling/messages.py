"""Messages, tools and tool calls, from the many ways that people write them to one."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.data.labelling.content import (
    AUDIO_COLUMNS,
    MEDIA_COLUMNS,
    Content,
    Passage,
    content_of,
    is_typed_parts,
    with_details,
)
from hyper_parallel.data.labelling.fields import Fields, Reading, decoded, list_of, mapping_of, text_of
from hyper_parallel.errors import DataError

ROLES = {
    "system": "system", "developer": "developer",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "chatbot": "assistant",
    "function_call": "call", "tool_call": "call",
    "tool": "tool", "observation": "tool", "function": "tool", "function_response": "tool", "tool_response": "tool",
    "ipython": "tool", "environment": "tool",
}  # fmt: skip
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    others: Mapping[str, Any] = {}


class Message(NamedTuple):
    role: str
    words: Passage = Passage()
    reasoning: Passage = Passage()
    calls: tuple[ToolCall, ...] = ()
    others: Mapping[str, Any] = {}
    """Keys that only a template may know."""
    is_trained: bool | None = None
    """If the message says so."""
    has_content: bool = True
    """Some templates tell no content from an empty one."""

    @property
    def content(self) -> str:
        return self.words.text

    @property
    def makes_calls(self) -> bool:
        return bool(self.calls or self.others.get("function_calls"))  # OLMo has them as text

    @property
    def results(self) -> list[dict[str, Any]]:
        """Gemma has the results of calls inside a message."""
        return self.others.get("tool_responses", [])


def said(role: str, text: str) -> Message:
    return Message(role, Passage(text))


def messages_of(value: Any, field: str, reading: Reading) -> list[Message]:
    messages: list[Message] = []
    for raw in list_of(value, field):
        message = _message(raw, reading)
        if message.role != "call":
            messages.append(message)
        elif messages and messages[-1].role == "assistant" and not messages[-1].results:
            messages[-1] = _joined(messages[-1], message)
        else:
            messages.append(message._replace(role="assistant"))
    return messages


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = []
    for raw in _one_or_many(value, "tools"):
        tool = mapping_of(raw, "a tool")
        if "function" not in tool and "name" in tool:
            bare = {key: each for key, each in tool.items() if (key, each) != ("type", "function")}
            tool = {"type": "function", "function": bare}
        if "function" in tool:
            function = mapping_of(tool["function"], "function")
            if function.get("parameters"):
                function = function | {"parameters": decoded(function["parameters"])}
            tool = tool | {"function": function}
        tools.append(tool)
    return tools


def _message(raw: Any, reading: Reading) -> Message:
    if not isinstance(raw := decoded(raw), dict):
        raise DataError(f"a message should have a role and content, but is {raw!r:.60}.")
    if len(raw) == 2 and raw.get("role") in ("user", "assistant") and isinstance(raw.get("content"), str):
        return said(raw["role"], text_of(raw["content"], "content"))  # as nearly all are, so it has to be quick
    fields = Fields(raw, reading, "a message's ")
    if (written_role := fields.take("role", "from")) is None:
        raise DataError(f"a message should have a `role`, but is {raw!r:.60}.")
    if (role := ROLES.get(str(written_role).strip().lower())) is None:
        raise DataError(f"the role {written_role!r:.60} is unknown. Use system, user, assistant or tool.")
    if name := fields.filled((*MEDIA_COLUMNS, *AUDIO_COLUMNS, "mask")):
        form = "Give it as a content part, or in a column of the record. " * (name in MEDIA_COLUMNS)
        raise DataError(f"a message's `{name}` is not supported. {form}{fields.way_out(name)}")

    given, content = fields.take("content", "value", "refusal"), Content()
    reasoning = Passage()
    if (thought := fields.take(*REASONING_KEYS)) not in (None, "", False):
        parts = content_of(thought, fields, "reasoning_content")
        reasoning = _as_one_part(parts.words) if parts.words.text else parts.reasoning
    raw_calls = _one_or_many(fields.take("tool_calls", "function_call"), "tool_calls")
    if role == "call" and not raw_calls:
        if isinstance(given, str) and (inline := _THOUGHT.fullmatch(given)):
            reasoning, given = reasoning._replace(text=reasoning.text + inline[1].strip()), inline[2]
        if not (raw_calls := _one_or_many(given, "tool_calls")):
            raise DataError(f"a {written_role!r} message should hold a call, but is empty.")
        given = ""
    elif role == "tool" and not isinstance(given, str | None) and not is_typed_parts(given):
        given = _json_text(given, "content")
    if given is not None or not (raw_calls or reasoning.text or fields.filled(("function_calls", "tool_responses"))):
        content = content_of(given, fields, "content")
    if reasoning.text and content.reasoning.text not in ("", reasoning.text):
        raise DataError("a message has reasoning both in its `content` and beside it. Keep one.")

    is_trained = fields.take_training_mark()
    calls = tuple(_call(call, reading, is_trained) for call in (*content.calls, *raw_calls))
    if calls and role not in ("assistant", "call"):
        raise DataError(f"only the assistant can make `tool_calls`, but a {written_role!r} message has them.")
    words = with_details(content.words, fields, "train_detail", "training_detail")
    if role in ("assistant", "call") and words.between:
        words = _as_one_part(words)
    elif role == "system" and isinstance(given, list) and reading.marks == "always":
        words = words._replace(between=((0, None), *words.between))  # Gemma 4 writes even one part unlike a string
    reasoning = with_details(reasoning if reasoning.text else content.reasoning, fields, "reasoning_training_detail")
    if (words.masked or reasoning.masked) and not (words.has_trained_text or reasoning.has_trained_text or calls):
        is_trained = False
    has_content = bool(words.text) or (isinstance(given, str) and role != "call")
    return Message(role, words, reasoning, calls, _others(fields), is_trained, has_content)


def _as_one_part(written: Passage) -> Passage:
    if written.visuals:
        raise DataError(
            "an assistant message has an image or a video, which no model here writes. Move it to a user's."
        )
    return written._replace(between=())


def _others(fields: Fields) -> dict[str, Any]:
    others = fields.take_rest()
    if "tool_responses" in others:
        results = [mapping_of(each, "tool_responses") for each in list_of(others["tool_responses"], "tool_responses")]
        if not all(isinstance(result.get("name"), str) for result in results):
            raise DataError("each of `tool_responses` needs the `name` of its tool.")
        others["tool_responses"] = results
    return others


def _joined(message: Message, calling: Message) -> Message:
    """A model writes its words and its calls in one turn."""
    if (message.is_trained is False) != (calling.is_trained is False):
        raise DataError("an assistant message and the call after it are one answer, but only one is to be trained on.")
    if calling.content or (calling.reasoning.text and (message.reasoning.text or message.calls)):
        raise DataError("a call that joins the assistant message before it can have no text of its own. Move it there.")
    return message._replace(
        reasoning=message.reasoning if message.reasoning.text else calling.reasoning,
        calls=message.calls + calling.calls,
        others={**calling.others, **message.others},
    )


def _call(raw: Any, reading: Reading, is_trained: bool | None) -> ToolCall:
    call = function = Fields(mapping_of(raw, "a tool call"), reading, "a call's ")
    if (wrapped := call.take("function")) is not None:
        function = Fields(mapping_of(wrapped, "function"), reading, "a call's ")
    if not (name := function.take("name")):
        raise DataError(f"a tool call needs a `name`, but is {raw!r:.60}.")
    if call.take_training_mark() is False and is_trained is not False:
        raise DataError("a call is marked as not to be trained on, but its message is not. Mark the whole message.")
    given = function.take("arguments", "parameters", "args", "input")
    arguments = {} if decoded(given) in ("", None) else mapping_of(given, "arguments")
    _json_text(arguments, "arguments")
    call.take("type")
    return ToolCall(text_of(name, "name"), arguments, function.take_rest() | call.take_rest())


def _one_or_many(value: Any, field: str) -> list[Any]:
    if (items := decoded(value)) in (None, "", {}):
        return []
    return [items] if isinstance(items, Mapping) else list_of(value, field)


def _json_text(value: Any, field: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise DataError(f"`{field}` holds NaN or infinity, which JSON does not have: {value!r:.100}.") from None
    except TypeError:
        raise DataError(
            f"`{field}` holds a value that JSON does not have, as when Arrow takes text for a date: {value!r:.100}. "
            "Give the data as local JSON files, which are read as they are written."
        ) from None
    return text_of(text, field)
