"""Recognising what a record is. Anything whose labels would be a guess is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyper_parallel.data.labelling.fields import list_of, mapping_of, named, text_of
from hyper_parallel.data.labelling.messages import Message, messages_of, tools_of
from hyper_parallel.data.reading.records import Record
from hyper_parallel.errors import DataError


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
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    """For the template, over those of `data.chat_template_kwargs`."""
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
_UNSUPPORTED = ("history", "images", "loss_mask", "completion_mask", "assistant_masks")


def names_a_record(names: Sequence[str], columns: Mapping[Any, str]) -> bool:
    """Whether a table with this header would hold records."""
    found = {name.strip().lower() for name in names}
    if columns:
        return found.issuperset(column.lower() for column in columns.values())
    return any(found.issuperset(kind) for kind in _KINDS)


def example_of(record: Record, columns: Mapping[Any, str], *, has_chat_template: bool) -> Example:
    fields = named(record.fields)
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
        return Text(text_of(fields["text"], "text"), record.starts_text, record.ends_text)
    for key in _UNSUPPORTED:
        if fields.get(key) not in (None, "", [], {}, "[]"):
            raise DataError(f"`{key}` is not supported. Remove it, or give the record as input_ids and labels.")
    if kind == "input_ids":
        return _tokens(fields)
    if kind == "prompt":
        return _prompt_and_completion(fields)
    if kind == "instruction":
        return _alpaca(fields, has_chat_template)
    return _chat(fields, messages_of(fields[kind], kind))


def _column(raw: Mapping[str, Any], fields: Mapping[str, Any], column: str) -> Any:
    if column in raw:
        return raw[column]
    if column.lower() in fields:
        return fields[column.lower()]
    raise DataError(f"`columns` names {column!r}, but this record has {', '.join(map(repr, raw))}.")


def _tokens(fields: Mapping[str, Any]) -> Tokens:
    lists = {key: list_of(fields[key], key) for key in ("input_ids", "labels", "attention_mask") if key in fields}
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
        answer = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        return _chat(fields, messages_of(prompt, "prompt"), messages_of(answer, "completion"))
    if extra := "system" if fields.get("system") else "tools" if _tools(fields) else None:
        raise DataError(f"a plain `prompt` has no place for `{extra}`. Put it in the prompt, or use `messages`.")
    return Completion(text_of(prompt, "prompt"), text_of(completion, "completion"))


def _alpaca(fields: Mapping[str, Any], has_chat_template: bool) -> Completion | Chat:
    system, instruction, context, output = (
        "" if fields.get(key) is None else text_of(fields[key], key)
        for key in ("system", "instruction", "input", "output")
    )
    if has_chat_template:
        question = "\n\n".join(filter(None, (instruction, context)))
        return _chat(fields, [{"role": "user", "content": question}, {"role": "assistant", "content": output}])
    if _tools(fields):
        raise DataError("`tools` needs a chat template, and the tokenizer has none. Set data.chat_template.")
    parts = (system, f"### Instruction:\n{instruction}", context and f"### Input:\n{context}", "### Response:\n")
    return Completion("\n\n".join(filter(None, parts)), output)


def _chat(fields: Mapping[str, Any], messages: list[Message], completion: list[Message] | None = None) -> Chat:
    messages = _with_system(fields, messages)
    variables = mapping_of(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    return Chat([*messages, *(completion or ())], _tools(fields), variables, 0 if completion is None else len(messages))


def _tools(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    return tools_of(fields.get("tools") or fields.get("functions"))


def _with_system(fields: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    if not fields.get("system"):
        return messages
    system = {"role": "system", "content": text_of(fields["system"], "system")}
    if not messages or messages[0]["role"] != "system":
        return [system, *messages]
    if messages[0] != system:
        raise DataError("the `system` field and the first message give different system prompts. Keep one.")
    return messages
