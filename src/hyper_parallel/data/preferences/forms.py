"""Reading a pair or a judged answer, as TRL, LlamaFactory, OpenAI and ms-swift write them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hyper_parallel.batch import IGNORE, Records
from hyper_parallel.data.labelling.examples import (
    CHOSEN,
    JUDGEMENTS,
    REJECTED,
    alpaca_prompt,
    chat_of,
    check_plain_prompt,
    fields_of,
    ids_of,
    is_blank,
    names_a_record,
    names_in,
    refuse_other_meanings,
    refuse_python_spelling,
    tokens_of,
)
from hyper_parallel.data.labelling.fields import Fields, Reading, decoded, verdict_of
from hyper_parallel.data.labelling.kinds import Chat, Completion, Tokens
from hyper_parallel.data.labelling.messages import ROLES, Message, messages_of, said
from hyper_parallel.data.labelling.visuals import illustrated
from hyper_parallel.data.reading.records import Record
from hyper_parallel.errors import DataError

Answered = Completion | Chat | Tokens
"""A prompt with one answer."""
Turns = str | list[Message]

_COMPLETION = ("completion", "output")
_CHATS = ("messages", "conversations")
_PROMPTS = ("prompt", *_CHATS, "instruction")
_LIKE_A_PROMPT = ("question", "query", "input", "problem", "context")
_GOOD = ("good", "chosen", "desirable", "correct", "wahr", "vrai", "verdadero", "vero")  # spreadsheets translate TRUE
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
_ROLE = re.compile(rf'"(role|from)"\s*:\s*"({"|".join(ROLES)})"', re.IGNORECASE)


def answers_of(
    record: Record, columns: Mapping[Any, str], reading: Reading, has_chat_template: bool, records: Records
) -> list[tuple[Answered, bool]]:
    """Each answer, and whether it is a good one. Nothing if the record is left out: `reading.events` says why."""
    fields = fields_of(record, columns, reading)
    given = {
        name for name in (*columns, *(key.strip().lower() for key in record.fields)) if name not in reading.ignored
    }
    is_pair = not given.isdisjoint((*REJECTED, "rejected_ids"))
    answers: list[Sequence[str]]
    is_judged = fields.filled(JUDGEMENTS) and "rejected" not in columns if is_pair else given & {*JUDGEMENTS}
    if records == "judged" and is_judged:
        answers, ids, verdicts = [_COMPLETION], ["completion_ids"], [_verdict(fields)]
        is_complete = not given.isdisjoint((*_COMPLETION, *_CHATS, *ids, "input_ids"))
    else:
        answers, ids, verdicts = [CHOSEN, REJECTED], ["chosen_ids", "rejected_ids"], [True, False]
        is_complete = is_pair and not given.isdisjoint((*CHOSEN, *_CHATS, "chosen_ids"))
    if not is_complete:
        raise _of_another_kind(record, given, records)
    refuse_other_meanings(fields, "prompt")
    if fields.take_training_mark() is False:
        reading.events.add("marked")
        return []
    examples: Sequence[Answered]
    if fields.filled(ids):
        examples = _tokenized(fields, ids)
    elif len(ids) == 1 and fields.filled(["input_ids"]):
        examples = [tokens_of(fields)]
    else:
        prompts = [name for name in _PROMPTS if name in columns] or [name for name in _PROMPTS if name in given]
        examples = _written(fields, prompts, answers, has_chat_template)
    if not examples:
        return []
    if name := fields.filled(("rejected_images", "rejected_videos")):
        raise DataError(f"`{name}` is not supported. Give whole chats, with content parts. {fields.way_out(name)}")
    examples = [illustrated(example, fields, record) for example in examples]
    fields.leave_rest()
    return list(zip(examples, verdicts, strict=True))


def _of_another_kind(record: Record, given: set[str], records: Records) -> DataError:
    wanted = "`prompt`, `completion` and `label`, or " * (records == "judged") + "`chosen` and `rejected`"
    way_out = "To rename columns, give the source as {path: ..., columns: {chosen: better, rejected: worse}}."
    if records == "judged":
        way_out = "To rename columns, give the source as {path: ..., columns: {completion: answer, label: is_good}}."
    if records == "pairs" and not given.isdisjoint(JUDGEMENTS):
        way_out = f"For single answers with a label, set objective.name=kto. {way_out}"
    elif names_a_record(list(given), {}):
        way_out = f"To fine-tune on it, set objective.name=sft. {way_out}"
    kind = "pairs" if records == "pairs" else "judged answers"
    return DataError(
        f"the objective takes {kind}, so a record needs {wanted}. This one has {names_in(record.fields)}. {way_out}"
    )


def _verdict(fields: Fields) -> bool:
    name = fields.filled(JUDGEMENTS) or "label"
    value = fields.remove(*JUDGEMENTS)
    verdict = True if str(value).strip().lower() in _GOOD else verdict_of(value)
    if verdict is None:
        raise DataError(
            f"`{name}` should say whether the answer is good, as true or false, or 1 or 0, but is {value!r:.60}. "
            "Turn a score into one of those, and leave out answers that were not judged."
        )
    return verdict


def _tokenized(fields: Fields, names: Sequence[str]) -> list[Tokens]:
    answers = [ids_of(fields.take(name) or [], name) for name in names]
    if not all(answers):
        fields.reading.events.add("empty answer")
        return []
    if (prompt := fields.take("prompt_ids")) is not None:
        prompt = ids_of(prompt, "prompt_ids")
    elif len(answers) == 1:
        raise DataError("`completion_ids` needs `prompt_ids` beside it. Add them, or give input_ids and labels.")
    else:
        start = _implied_length(*answers)
        prompt, answers = answers[0][:start], [answer[start:] for answer in answers]
    if not prompt:
        fields.reading.events.add("no prompt")
    return [Tokens(prompt + answer, [IGNORE] * len(prompt) + answer) for answer in answers]


def _written(
    fields: Fields, prompts: list[str], names: Sequence[Sequence[str]], has_chat_template: bool
) -> Sequence[Completion | Chat]:
    """`prompts` are the fields that may hold the prompt, and `names` those for each answer."""
    wrapped = None if fields.filled(prompts) else decoded(fields.peek("input"))
    if isinstance(wrapped, dict) and "messages" in wrapped:  # OpenAI's
        fields.remove("input")
        fields.rename({name: (name, value) for name, value in wrapped.items()})
        prompts = ["messages"]
    answers = [_take_turns(fields, *each) for each in names]
    if not answers[0] and (name := fields.filled(_CHATS)):
        return _ending_a_chat(fields, messages_of(fields.take(name), name, fields.reading), answers[1:])
    if not all(answers):
        return _left_out(fields, "empty answer")
    if any(map(_is_whole, answers)):
        return _whole_chats(fields, list(map(_as_answer, answers)), prompts)
    if not prompts:
        return _without_prompt(fields, answers)
    name = fields.filled(prompts) or next((each for each in prompts if fields.peek(each) is not None), None)
    return _after_prompt(fields, name, answers, has_chat_template) if name else _left_out(fields, "null")


def _ending_a_chat(fields: Fields, chat: list[Message], others: Sequence[Turns]) -> list[Chat]:
    """The first answer is the chat's last."""
    start = _start_of_last_answer(chat)
    if not (chat[start:] and all(others)):
        return _left_out(fields, "empty answer")
    if any(map(_is_whole, others)):
        return _whole_chats(fields, [chat, *map(_as_answer, others)], [])
    return _chats(fields, chat[:start], [chat[start:], *others])


def _after_prompt(
    fields: Fields, name: str, answers: Sequence[Turns], has_chat_template: bool
) -> Sequence[Completion | Chat]:
    prompt: Turns
    if name in _CHATS:
        prompt = _without_answer(messages_of(fields.take(name) or [], name, fields.reading), answers[0], name)
    elif name == "instruction":
        prompt = alpaca_prompt(fields, has_chat_template)
    else:
        value = fields.take(name)
        prompt = _turns(value, name, fields) or (value if isinstance(value, str) else [])  # spaces are text too
    if is_blank(fields.peek(name)):
        fields.reading.events.add("no prompt")
    texts = [answer for answer in answers if isinstance(answer, str)]
    if isinstance(prompt, list) or len(texts) < len(answers):
        return _chats(fields, _as_question(prompt), answers)
    if name != "instruction":
        check_plain_prompt(fields)
    if prompt.strip() and all(text.startswith(prompt) for text in texts):
        fields.reading.events.add("prompt twice")
    return [Completion(prompt, text) for text in texts]


def _without_prompt(fields: Fields, answers: Sequence[Turns]) -> Sequence[Completion | Chat]:
    _refuse_unnamed_prompt(fields, answers)
    chosen, rejected = answers
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        fields.reading.events.add("no prompt")
        return _chats(fields, _as_question(""), answers)
    check_plain_prompt(fields)
    start = _implied_length(chosen, rejected)
    if chosen[:start].endswith(" ") and chosen[start] != rejected[start]:
        start -= 1  # a word keeps the space before it
    # It is reported, since answers that lack their prompt may begin alike too.
    fields.reading.events.add("implied prompt" if start else "no prompt")
    return [Completion(chosen[:start], text[start:]) for text in (chosen, rejected)]


def _left_out(fields: Fields, reason: str) -> list[Chat]:
    fields.reading.events.add(reason)
    return []


def _chats(fields: Fields, prompt: list[Message], answers: Sequence[Turns]) -> list[Chat]:
    return [chat_of(fields, prompt, _as_answer(answer)) for answer in answers]


def _whole_chats(fields: Fields, chats: list[list[Message]], prompts: Sequence[str]) -> list[Chat]:
    """Each has its own prompt. Another field often repeats it, or the chosen chat, and then says nothing new."""
    if not all(map(_is_whole, chats)):
        raise DataError("one answer comes with its whole chat, and the other without. Write both in the same way.")
    before: list[Message] = []
    for name in prompts:
        prompt = _turns(fields.peek(name), name, fields)
        if _is_in(chats[0], prompt):
            fields.take(name)
        elif name == "prompt" and isinstance(prompt, list):  # such as a system message
            before = _as_question(_take_turns(fields, name))
    start = _implied_length(*chats) if len(chats) == 2 else _start_of_last_answer(chats[0])
    if any(message.role != "assistant" for chat in chats for message in chat[start:][:1]):
        fields.reading.events.add("two prompts")
    return _chats(fields, before + chats[0][:start], [chat[start:] for chat in chats])


def _is_in(chat: list[Message], prompt: Turns) -> bool:
    if isinstance(prompt, str):
        return any(prompt.strip() in message.content for message in chat)
    return all(message in chat for message in prompt)


def _without_answer(chat: list[Message], answer: Turns, name: str) -> list[Message]:
    start = _start_of_last_answer(chat)
    if chat[start:] not in ([], _as_answer(answer)):
        raise DataError(f"`{name}` is the prompt, but ends with an answer of its own. Remove that message.")
    return chat[:start]


def _refuse_unnamed_prompt(fields: Fields, answers: Sequence[Turns]) -> None:
    """Or the answers would be trained on without it."""
    name = fields.filled(_LIKE_A_PROMPT)
    if name and str(fields.peek(name)).strip() not in answers[0]:
        raise DataError(
            f"this record has no `prompt`, but its `{name}` looks like one. Give the source as {{path: ..., columns: "
            f"{{instruction: {name}}}}} to make it a chat, or with {{prompt: {name}}} to join the texts as they are. "
            + fields.way_out(name)
        )
    if len(answers) == 1:
        raise DataError("this answer has no `prompt`. Add one, or name its column: columns: {prompt: question}.")


def _take_turns(fields: Fields, *names: str) -> Turns:
    return _turns(fields.take(*names), fields.filled(names) or names[0], fields)


def _turns(value: Any, name: str, fields: Fields) -> Turns:
    """Messages, one message, a table's cell that spells either, or text. It is empty for a blank."""
    if is_blank(value):
        return ""
    if isinstance(value, str):
        refuse_python_spelling(f"[{value}]" if value.startswith("{") else value, name)
        value = _spelt_messages(value, name) or value
    if isinstance(value, list | dict):
        return messages_of([value] if isinstance(value, dict) else value, name, fields.reading)
    return fields.as_text(value, name)


def _spelt_messages(text: str, name: str) -> Any:
    """None for other JSON, which may well be an answer."""
    if not (opening := _JSON_OBJECTS.match(text)):
        return None
    spelt = decoded(text)
    if isinstance(spelt, str) and _ROLE.match(text, opening.end() - 1):
        raise DataError(f"`{name}` starts as messages in JSON, but is not valid JSON. It ends with {text[-60:]!r}.")
    first = spelt[0] if isinstance(spelt, list) else spelt
    roles = [role for key, role in first.items() if key.lower() in ("role", "from")] if isinstance(first, dict) else []
    return spelt if any(str(role).strip().lower() in ROLES for role in roles) else None


def _as_question(prompt: Turns) -> list[Message]:
    return [said("user", prompt)] if isinstance(prompt, str) else prompt


def _as_answer(answer: Turns) -> list[Message]:
    return [said("assistant", answer)] if isinstance(answer, str) else answer


def _is_whole(answer: Turns) -> bool:
    return isinstance(answer, list) and answer[0].role in ("system", "developer", "user")


def _start_of_last_answer(chat: list[Message]) -> int:
    return max((turn for turn, message in enumerate(chat, start=1) if message.role != "assistant"), default=0)


def _implied_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Of the common start, which leaves something of each."""
    most = min(len(chosen), len(rejected)) - 1
    return next((place for place in range(most) if chosen[place] != rejected[place]), most)
