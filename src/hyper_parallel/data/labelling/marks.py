"""Marks in a chat's messages, which show whether and where a template writes each of them."""

import re
from collections import Counter

from hyper_parallel.data.labelling.content import Passage
from hyper_parallel.data.labelling.messages import Message

# Unicode reserves these for a program's own use, so they are not in real text.
START, END, RESULT, CALL, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd5", "\ufdd6", "\ufdd2"
MARK = re.compile(f"[{START}{END}{RESULT}{CALL}][0-9.]+{_CLOSE}")
_ESCAPED = re.compile(r"\\u(fdd[0-6])")
_OPENING_TAG = re.compile(r"<\w+>")


def mark(kind: str, turn: int, item: int = 0) -> str:
    return f"{kind}{turn}.{item}{_CLOSE}"


def marked(message: Message, turn: int, with_answers: bool = True) -> tuple[Message, list[str]]:
    """The message, and the marks that it now has.

    They stay inside whitespace, which templates trim, and inside a tag that a template may look for.
    """
    content, between, marks = message.content, message.words.between, []
    end = len(content.rstrip())
    if message.role == "assistant":  # how an answer begins is the template's to change
        if with_answers and end:
            marks.append(mark(END, turn))
            content = content[:end] + marks[0] + content[end:]
    elif end or not (between or message.results or message.role in ("system", "developer")):
        start = min(end, len(content) - len(content.lstrip()))
        if (tag := _OPENING_TAG.match(content, start)) and content.endswith(closing := f"</{tag[0][1:]}", 0, end):
            start, end = tag.end(), end - len(closing)
        marks += [mark(START, turn), mark(END, turn)]
        content = "".join((content[:start], marks[0], content[start:end], marks[1], content[end:]))
        between = tuple((at + len(marks[0]) * (at > start) + len(marks[1]) * (at >= end), each) for at, each in between)
    calls, others = message.calls, message.others
    if calls and with_answers:
        marks += [mark(CALL, turn, item) for item in range(len(calls))]
        calls = tuple(call._replace(name=call.name + mark(CALL, turn, item)) for item, call in enumerate(calls))
    if results := message.results:
        marks += [mark(RESULT, turn, item) for item in range(len(results))]
        results = [each | {"name": mark(RESULT, turn, item) + each["name"]} for item, each in enumerate(results)]
        others = {**others, "tool_responses": results}
    words = Passage(content, (), between)
    return Message(message.role, words, message.reasoning, calls, others, None, message.has_content), marks


def marks_in(marked_text: str) -> set[str]:
    """Also those that the template escaped, as JSON."""
    return set(MARK.findall(_ESCAPED.sub(lambda found: chr(int(found[1], 16)), marked_text)))


def locate(marked_text: str, text: str) -> dict[str, int] | None:
    """The place in `text` of each mark that the template wrote once, and of each call before its name is repeated.

    None if the marks changed the text.
    """
    if MARK.sub("", marked_text) != text:
        return None
    places: dict[str, int] = {}
    removed, found = 0, list(MARK.finditer(marked_text))
    for each in found:
        places.setdefault(each[0], each.start() - removed)
        removed += len(each[0])
    if len(places) < len(found):
        counts = Counter(each[0] for each in found)
        return {each: place for each, place in places.items() if counts[each] == 1 or each[0] == CALL}
    return places
