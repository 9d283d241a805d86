"""Recognising what a record is. Anything whose labels would be a guess is refused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hyper_parallel.data.formats import Record
from hyper_parallel.errors import DataError

Message = dict[str, str]


@dataclass(frozen=True)
class Text:
    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    prompt_messages: int = 0
    """This many messages at the start are context, even the assistant's."""


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int] | None


Example = Text | Completion | Chat | Tokens

# Data sets often carry a flat `text` beside the fields that it was made from, so the richer kinds come first.
_KINDS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
_ROLES = {
    "system": "system", "developer": "developer",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant",
}  # fmt: skip
_UNSUPPORTED_IN_RECORD = (
    "tools", "functions", "history", "images", "chat_template_kwargs", "loss_mask", "completion_mask",
    "assistant_masks",
)  # fmt: skip
_UNSUPPORTED_IN_MESSAGE = ("tool_calls", "function_call", "reasoning_content", "thinking")


def example_of(record: Record, columns: Mapping[Any, str], *, has_chat_template: bool) -> Example:
    fields = _named(record.fields)
    fields |= {field: _column(record.fields, fields, column) for field, column in columns.items()}
    kinds = [kind for kind in _KINDS if not columns.keys().isdisjoint(kind)] or _KINDS
    kind = next((kind[0] for kind in kinds if all(fields.get(field) is not None for field in kind)), None)
    if kind is None:
        found = ", ".join(f"{key!r}{' (null)' if value is None else ''}" for key, value in record.fields.items())
        raise DataError(
            f"a record needs one of: {'; '.join(' and '.join(kind) for kind in kinds)}. This one has "
            f"{found or 'no fields'}. To rename columns, give the source as {{path: ..., columns: {{text: body}}}}."
        )
    if kind == "text":
        return Text(_text(fields["text"], "text"), record.starts_text, record.ends_text)
    _refuse_unsupported(fields, _UNSUPPORTED_IN_RECORD)
    if kind == "input_ids":
        return _tokens(fields)
    if kind == "prompt":
        return _prompt_and_completion(fields)
    if kind == "instruction":
        return _alpaca(fields, has_chat_template)
    return Chat(_with_system(fields, _messages(fields[kind], kind)))


def _named(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Fields by lower-case name. Null counts as absent, since Parquet fills every missing key with it."""
    fields = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    return fields | {key: raw[key] for key in fields if raw.get(key) is not None}  # an exact name wins


def _column(raw: Mapping[str, Any], fields: Mapping[str, Any], column: str) -> Any:
    if column in raw:
        return raw[column]
    if column.lower() in fields:
        return fields[column.lower()]
    raise DataError(f"`columns` names {column!r}, but this record has {', '.join(map(repr, raw))}.")


def _refuse_unsupported(fields: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        if fields.get(key) not in (None, "", [], {}, "[]"):
            raise DataError(f"`{key}` is not supported yet. Remove it, or give the record as input_ids and labels.")


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"`{field}` should be text, but is {value!r:.60}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        near = value[max(0, error.start - 20) : error.end + 20]
        raise DataError(f"`{field}` is not valid Unicode near {near!r}. Save the file as UTF-8.") from None
    return value


def _list(value: Any, field: str) -> list[Any]:
    """A list, which a CSV cell holds as JSON text."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise DataError(f"`{field}` should be a list, but is {value!r:.60}.")
    return items


def _tokens(fields: Mapping[str, Any]) -> Tokens:
    lists = {key: _list(fields[key], key) for key in ("input_ids", "labels", "attention_mask") if key in fields}
    for key, values in lists.items():
        if wrong := [value for value in values if type(value) is not int]:
            raise DataError(f"`{key}` should hold whole numbers, but holds {wrong[0]!r:.60}.")
        if len(values) != len(lists["input_ids"]):
            raise DataError(f"`{key}` has {len(values)} entries for {len(lists['input_ids'])} input_ids. Align them.")
    if mask := lists.pop("attention_mask", None):
        if not set(mask) <= {0, 1}:
            raise DataError("`attention_mask` should hold only 0 and 1. Give each document a record of its own.")
        lists = {
            key: [value for value, real in zip(values, mask, strict=True) if real] for key, values in lists.items()
        }
    return Tokens(lists["input_ids"], lists.get("labels"))


def _prompt_and_completion(fields: Mapping[str, Any]) -> Completion | Chat:
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list):
        context = _with_system(fields, _messages(prompt, "prompt"))
        answer = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        return Chat(context + _messages(answer, "completion"), prompt_messages=len(context))
    if fields.get("system"):
        raise DataError("a plain `prompt` has no place for `system`. Put it in the prompt, or use `messages`.")
    return Completion(_text(prompt, "prompt"), _text(completion, "completion"))


def _alpaca(fields: Mapping[str, Any], has_chat_template: bool) -> Completion | Chat:
    system, instruction, context, output = (
        "" if fields.get(key) is None else _text(fields[key], key)
        for key in ("system", "instruction", "input", "output")
    )
    if has_chat_template:
        question = "\n\n".join(filter(None, (instruction, context)))
        return Chat(
            _with_system(fields, [{"role": "user", "content": question}, {"role": "assistant", "content": output}])
        )
    parts = (system, f"### Instruction:\n{instruction}", context and f"### Input:\n{context}", "### Response:\n")
    return Completion("\n\n".join(filter(None, parts)), output)


def _with_system(fields: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    if not fields.get("system"):
        return messages
    system = {"role": "system", "content": _text(fields["system"], "system")}
    if not messages or messages[0]["role"] != "system":
        return [system, *messages]
    if messages[0] != system:
        raise DataError("the `system` field and the first message give different system prompts. Keep one.")
    return messages


def _messages(value: Any, field: str) -> list[Message]:
    return [_message(message) for message in _list(value, field)]


def _message(raw: Any) -> Message:
    if not isinstance(raw, dict):
        raise DataError(f"a message should have a role and content, but is {raw!r:.60}.")
    fields = _named(raw)
    _refuse_unsupported(fields, _UNSUPPORTED_IN_MESSAGE)
    if fields.get("weight", 1) != 1:
        raise DataError("a message's `weight` is not supported yet. Use data.train_on, or input_ids and labels.")
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if (known_role := _ROLES.get(str(role).strip().lower())) is None:
        raise DataError(f"the role {role!r} is not supported. Use system, user or assistant.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), "content") for part in content)
    return {"role": known_role, "content": _text(content, "content")}
