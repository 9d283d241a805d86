"""Recognising what a record is. Anything whose labels would be a guess is refused."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hyper_parallel.batch import Records
from hyper_parallel.data.labelling.content import AUDIO_COLUMNS, AUDIO_REFUSED, MEDIA_COLUMNS
from hyper_parallel.data.labelling.fields import (
    Fields,
    Reading,
    decoded,
    list_of,
    mapping_of,
    text_of,
    verdict_of,
)
from hyper_parallel.data.labelling.kinds import Chat, Completion, Example, Text, Tokens
from hyper_parallel.data.labelling.messages import Message, messages_of, said, tools_of
from hyper_parallel.data.labelling.visuals import illustrated
from hyper_parallel.data.reading.records import Record
from hyper_parallel.errors import DataError

# Data sets often carry a flat `text` beside the fields that it was made from, so the richer kinds come first.
_KINDS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
# Fields that change what a record means. Without them, it would be trained on as something else.
_PER_TOKEN = (
    "loss_mask", "completion_mask", "assistant_masks", "assistant_tokens_mask", "label_mask", "loss_weights",
    "shift_labels", "seq_lengths", "pixel_values",
)  # fmt: skip
JUDGEMENTS = ("label", "kto_tag")
CHOSEN = ("chosen", "preferred_output", "chosen_messages")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
_PREFERENCES = (*CHOSEN, *REJECTED)
_PAIR_KINDS = (
    *itertools.product(CHOSEN, REJECTED),
    ("chosen_ids", "rejected_ids"),
)
_JUDGED_IDS = ("prompt_ids", "completion_ids")
_USUAL_KINDS: dict[Records, Sequence[tuple[str, ...]]] = {
    "text": _KINDS,
    "pairs": [("chosen", "rejected")],
    "judged": [("prompt", "completion", "label")],
}
_FOR_PAIRS = "To train on pairs, set objective.name to dpo, ipo, simpo, orpo, kto or reward."
_FOR_JUDGED = "To train on good and bad answers, set objective.name=kto."
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_PYTHON_MESSAGES = re.compile(r"\s*\[\{(?='.*\}\]\s*\Z).*'(role|from)': '(system|user|human|assistant|gpt)'", re.DOTALL)
_MOST_FIELDS_NAMED = 20


def names_a_record(names: Sequence[str], columns: Mapping[Any, str]) -> bool:
    """Whether a table with this header would hold records."""
    found = {name.strip().lower() for name in names}
    if columns:
        return found.issuperset(column.lower() for column in columns.values())
    return any(found.issuperset(kind) for kind in (*_KINDS, *_PAIR_KINDS, _JUDGED_IDS))


def wanted_fields(columns: Mapping[Any, str], records: Records = "text") -> str:
    usual = _USUAL_KINDS[records]
    return " and ".join(map(repr, columns.values())) or f"the fields of a record ({_in_words(usual)})"


def _in_words(kinds: Sequence[tuple[str, ...]]) -> str:
    return "; ".join(" and ".join(kind) for kind in kinds)


def fields_of(record: Record, columns: Mapping[Any, str], reading: Reading) -> Fields:
    fields = Fields(record.fields, reading)
    if columns:
        fields.rename(
            {field: (name, _column(record.fields, name, field in MEDIA_COLUMNS)) for field, name in columns.items()}
        )
    if reading.for_objective:
        fields.take_for_objective()
    return fields


def example_of(record: Record, columns: Mapping[Any, str], reading: Reading, has_chat_template: bool) -> Example | None:
    """None for a record that is left out, and then `reading.events` says why."""
    fields = fields_of(record, columns, reading)
    names = _kind(record, fields, columns)
    kind, *answer = names
    refuse_other_meanings(fields, kind)
    reason = None
    if fields.take_training_mark(is_beside_text=kind == "text") is False:
        reason = "marked"
    elif answer and is_blank(fields.peek(answer[0])):
        reason = "no answer"
    elif fields.peek(kind) is None or (fields.peek(kind) == "" and not answer and kind != "text"):
        reason = "null"
    if reason:
        is_kept = reading.keeps_all and all(fields.peek(name) is not None for name in names)
        reading.events.add("kept" if is_kept else reason)
        if not is_kept:
            return None
    if answer and is_blank(fields.peek(kind)):
        reading.events.add("no prompt")
    example: Example
    if kind == "text":
        # A number is no document, so it shows a wrong column.
        example = Text(text_of(fields.take("text"), "text"), record.starts_text, record.ends_text)
    elif kind == "input_ids":
        example = tokens_of(fields)
    elif kind == "prompt":
        example = _prompt_and_completion(fields)
    elif kind == "instruction":
        example = _alpaca(fields, has_chat_template)
    else:
        example = chat_of(fields, messages_of(fields.take(kind), kind, reading))
    example = illustrated(example, fields, record)
    fields.leave_rest()
    return example


def _column(raw: Mapping[str, Any], column: str, is_optional: bool) -> Any:
    for key in itertools.chain([column] * (column in raw), raw):
        if key == column or key.strip().lower() == column.lower():
            return raw[key]
    if is_optional:
        return None
    raise DataError(f"`columns` names {column!r}, but this record has {names_in(raw)}.")


def names_in(raw: Mapping[str, Any]) -> str:
    first = itertools.islice(raw.items(), _MOST_FIELDS_NAMED)
    names = ", ".join(f"{key!r:.60}{' (null)' if value is None else ''}" for key, value in first)
    return names + ", and more" * (len(raw) > _MOST_FIELDS_NAMED) or "no fields"


def _kind(record: Record, fields: Fields, columns: Mapping[Any, str]) -> tuple[str, ...]:
    kinds = [kind for kind in _KINDS if not columns.keys().isdisjoint(kind)] or _KINDS
    for kind in kinds:
        if all(fields.peek(field) is not None for field in kind) and fields.filled(kind):
            return kind
    names = {*columns, *(key.strip().lower() for key in record.fields)}
    for kind in kinds:
        if names.issuperset(kind):  # with an empty cell, as pandas saves it
            return kind
    if any(map(names.issuperset, _PAIR_KINDS)):
        raise DataError(
            f"this record is a pair, and the objective takes single texts or chats. {_FOR_PAIRS} To fine-tune on the "
            "better answers, give the source as {path: ..., columns: {completion: chosen}}, or {messages: chosen}."
        )
    if names.issuperset(_JUDGED_IDS) and not names.isdisjoint(JUDGEMENTS):
        raise DataError(f"this record is a judged answer, which the objective does not take. {_FOR_JUDGED}")
    if "segments" in names:
        raise DataError("Axolotl's `segments` are not supported. Give prompt and completion, or input_ids and labels.")
    has_list = any(isinstance(value, list) for value in record.fields.values())
    raise DataError(
        f"a record needs one of: {_in_words(kinds)}. This one has {names_in(record.fields)}. "
        "To rename columns, give the source as {path: ..., columns: {text: body}}."
        + " If this object holds all the records, save them as JSON Lines."
        * has_list
    )


def is_blank(value: Any) -> bool:
    """A line break or a tab may be what is to be learnt, as in code."""
    return value in (None, []) or (isinstance(value, str) and not value.strip(" \xa0\u3000"))


def refuse_other_meanings(fields: Fields, kind: str) -> None:
    if name := fields.filled(_PER_TOKEN if kind == "text" else ("history", *_PER_TOKEN)):
        way_out = fields.way_out(name, "token_fields" if name.endswith(("mask", "masks", "weights")) else "")
        form = "`messages`" if name == "history" else "input_ids and labels"
        raise DataError(f"`{name}` is not supported. Give the record as {form}. {way_out}")
    if (name := fields.filled(AUDIO_COLUMNS)) and (kind != "text" or "<audio>" in str(fields.peek("text"))):
        raise DataError(f"`{name}` is not supported. {AUDIO_REFUSED} {fields.way_out(name)}")
    for name in JUDGEMENTS if kind != "text" else ():
        if verdict_of(value := fields.peek(name)) is not False:
            continue
        spelling = str(value).strip().lower()
        may_be_class = name == "label" and spelling in ("0", "0.0", "-1", "-1.0", "no")
        answer = fields.peek("completion" if kind == "prompt" else "output")
        if may_be_class and (kind == "input_ids" or spelling == str(answer).strip().lower()):
            continue
        meaning = "may be a class, or may mark" if may_be_class else "marks"
        raise DataError(
            f"`{name}` is {value!r}, which {meaning} an answer as bad. Leave out records with bad answers, or training "
            f"would teach them. {_FOR_JUDGED} {fields.way_out(name, 'document_fields')}"
        )


def ids_of(value: Any, field: str) -> list[int]:
    ids = list_of(value, field)
    if wrong := [each for each in ids if type(each) is not int]:
        raise DataError(f"`{field}` should hold whole numbers, but holds {wrong[0]!r:.60}.")
    return ids


def tokens_of(fields: Fields) -> Tokens:
    keys = ("input_ids", "labels", "attention_mask", "position_ids")
    lists = {key: ids_of(fields.take(key), key) for key in keys if fields.peek(key) is not None}
    for key, values in lists.items():
        if len(values) != len(lists["input_ids"]):
            raise DataError(f"`{key}` has {len(values)} entries for {len(lists['input_ids'])} input_ids. Align them.")
    if mask := lists.pop("attention_mask", None):
        if not set(mask) <= {0, 1}:
            raise DataError("`attention_mask` should hold only 0 and 1. Give each document a record of its own.")
        lists = {
            key: [value for value, real in zip(values, mask, strict=True) if real] for key, values in lists.items()
        }
    if any(after != before + 1 for before, after in itertools.pairwise(lists.get("position_ids", ()))):
        raise DataError("`position_ids` should count up by one. Give each document a record of its own.")
    return Tokens(lists["input_ids"], lists.get("labels"), mask)


def _prompt_and_completion(fields: Fields) -> Completion | Chat:
    prompt, completion = fields.take("prompt"), fields.take("completion")
    refuse_python_spelling(prompt, "prompt")
    refuse_python_spelling(completion, "completion")
    if isinstance(prompt, list) or _spells_messages(prompt):
        if isinstance(completion, list | dict) or _spells_messages(completion):
            answer = messages_of(completion, "completion", fields.reading)
        else:
            answer = [said("assistant", fields.as_text(completion, "completion"))]
        return chat_of(fields, messages_of(prompt, "prompt", fields.reading), answer)
    check_plain_prompt(fields)
    return Completion(fields.as_text(prompt, "prompt"), fields.as_text(completion, "completion"))


def refuse_python_spelling(value: Any, field: str) -> None:
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        list_of(value, field)  # which says why it cannot be read


def check_plain_prompt(fields: Fields) -> None:
    if extra := "system" if fields.peek("system") else "tools" if _tools(fields) else None:
        raise DataError(f"a plain `prompt` has no place for `{extra}`. Put it in the prompt, or use `messages`.")


def _spells_messages(value: Any) -> bool:
    """As a table's cell does."""
    items = decoded(value) if isinstance(value, str) and _LIST_OF_OBJECTS.match(value) else None
    return isinstance(items, list) and bool(items) and all(isinstance(each, dict) and "role" in each for each in items)


def _alpaca(fields: Fields, has_chat_template: bool) -> Completion | Chat:
    prompt, output = alpaca_prompt(fields, has_chat_template), fields.take_text("output")
    if isinstance(prompt, str):
        return Completion(prompt, output)
    return chat_of(fields, [*prompt, said("assistant", output)])


def alpaca_prompt(fields: Fields, has_chat_template: bool) -> str | list[Message]:
    instruction, context = map(fields.take_text, ("instruction", "input"))
    if has_chat_template:
        return [said("user", "\n\n".join(filter(None, (instruction, context))))]
    if _tools(fields):
        raise DataError("`tools` needs a chat template, and the tokenizer has none. Set data.chat_template.")
    system = fields.take_text("system")
    parts = (system, f"### Instruction:\n{instruction}", context and f"### Input:\n{context}", "### Response:\n")
    return "\n\n".join(filter(None, parts))


def chat_of(fields: Fields, messages: list[Message], completion: list[Message] | None = None) -> Chat:
    messages = _with_system(fields, messages)
    whole = [*messages, *(completion or ())]
    if (name := fields.filled(_PREFERENCES)) and not fields.is_taken(name) and whole and whole[-1].role != "assistant":
        raise DataError(
            f"`{name}` makes this record a pair, and the objective takes single texts or chats. {_FOR_PAIRS} "
            f"To fine-tune, add the answer to train on to the messages. {fields.way_out(name)}"
        )
    variables = mapping_of(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    return Chat(whole, _tools(fields), variables, 0 if completion is None else len(messages))


def _tools(fields: Fields) -> list[dict[str, Any]]:
    return tools_of(fields.take("tools", "functions"))


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if not (system := fields.take_text("system")):
        return messages
    if not messages or messages[0].role != "system":
        return [said("system", system), *messages]
    if messages[0].content != system:
        raise DataError("the `system` field and the first message give different system prompts. Keep one.")
    return messages
