"""Messages, tools and tool calls, from the ways that people write them to the one that chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from hyper_parallel.data.labelling.fields import decoded, list_of, mapping_of, named, text_of
from hyper_parallel.errors import DataError

Message = dict[str, Any]
"""`role` and `content`, which is text; perhaps `tool_calls`, `reasoning_content` and keys that we only pass on."""

_ROLES = {
    "system": "system", "developer": "developer",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant",
    "function_call": "call", "tool_call": "call",
    "tool": "tool", "observation": "tool", "function": "tool", "function_response": "tool", "tool_response": "tool",
    "ipython": "tool",
}  # fmt: skip
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *_REASONING_KEYS}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def messages_of(value: Any, field: str) -> list[Message]:
    messages: list[Message] = []
    for raw in list_of(value, field):
        message = _message(raw)
        if message["role"] != "call":
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":  # a model writes its words and its calls in one turn
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message | {"role": "assistant"})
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


def reasoning_of(message: Message) -> str:
    """Also if it is written into the content."""
    inline = _THOUGHT.match(message["content"])
    return (message.get("reasoning_content") or (inline[1] if inline else "")).strip()


def _message(raw: Any) -> Message:
    if not isinstance(raw := decoded(raw), dict):
        raise DataError(f"a message should have a role and content, but is {raw!r:.60}.")
    fields = named(raw)
    written_role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if written_role is None:
        raise DataError(f"a message should have a `role`, but is {raw!r:.60}.")
    if (role := _ROLES.get(str(written_role).strip().lower())) is None:
        raise DataError(f"the role {written_role!r} is unknown. Use system, user, assistant or tool.")
    if fields.get("weight", 1) not in (0, 1):
        raise DataError(f"a message's `weight` should be 0 or 1, but is {fields['weight']!r:.60}.")
    reasoning = next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "call" and not calls:
        if isinstance(content, str) and (thought := _THOUGHT.fullmatch(content)):
            reasoning, content = thought[1].strip(), thought[2]
        calls, content = content, ""
    calls = [_call(call) for call in _one_or_many(calls, "tool_calls")]
    if role == "call" and not calls:
        raise DataError(f"a {written_role!r} message should hold a call, but is empty.")
    if calls and role not in ("assistant", "call"):
        raise DataError(f"only the assistant can make `tool_calls`, but a {written_role!r} message has them.")

    message: Message = {
        "role": role,
        "content": "" if content is None and (calls or reasoning) else _content(content, role),
    }
    if reasoning:
        message["reasoning_content"] = message["thinking"] = text_of(reasoning, "reasoning_content")
    if calls:
        message["tool_calls"] = calls
    return message | {key: value for key, value in fields.items() if key not in _READ_KEYS}


def _content(content: Any, role: str) -> str:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts and (content or role != "tool") and all(part["type"] == "text" for part in content):
        return "".join(text_of(part.get("text"), "content") for part in content)
    if role == "tool" and not isinstance(content, str | None):
        return _json_text(content, "content")
    return text_of(content, "content")


def _call(raw: Any) -> dict[str, Any]:
    call = named(mapping_of(raw, "a tool call"))
    function = named(mapping_of(call["function"], "function")) if "function" in call else call
    if not function.get("name"):
        raise DataError(f"a tool call needs a `name`, but is {raw!r:.60}.")
    given = next((function[key] for key in ("arguments", "parameters", "args") if key in function), "")
    arguments = {} if decoded(given) in ("", None) else mapping_of(given, "arguments")
    _json_text(arguments, "arguments")
    known = {"type": "function", "function": {"name": text_of(function["name"], "name"), "arguments": arguments}}
    return known | ({"id": call["id"]} if "id" in call else {})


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
