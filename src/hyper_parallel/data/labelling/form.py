"""Writing a message in the form that one chat template reads."""

import json
from typing import Any, Literal, NamedTuple

from hyper_parallel.data.labelling.messages import REASONING_KEYS, Message, ToolCall


class Form(NamedTuple):
    known: frozenset[str]
    """The words in the template's source."""
    words_as_part: bool = False
    roles_with_parts: tuple[str, ...] = ()
    """Those whose messages it reads in several parts."""
    reasoning_as_part: bool = False
    arguments_as_text: bool = False
    no_words_as_none: Literal["never", "if absent", "always"] = "never"
    result_role: str = "tool"

    def written(self, message: Message) -> dict[str, Any]:
        role, content, reasoning = message.role, message.content, message.reasoning.text
        written: dict[str, Any] = {"role": self.result_role if role == "tool" else role, "content": content}
        has_parts = message.words.between and (role in self.roles_with_parts or message.words.visuals)
        if has_parts:
            written["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                for part in message.words.parts
            ]
        elif self.words_as_part:
            written["content"] = [{"type": "text", "text": content}]
        if message.calls:
            written["tool_calls"] = list(map(self._call, message.calls))
            if not content and self.no_words_as_none in ("always", *["if absent"] * (not message.has_content)):
                written["content"] = None
        if reasoning and self.reasoning_as_part:
            written["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
        elif reasoning:
            written |= {key: reasoning for key in REASONING_KEYS if key in self.known}
        return written | dict(message.others) if message.others else written

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        passed = {key: value for key, value in call.others.items() if self.passes_on(key)}
        function = {"name": call.name, "arguments": arguments} | {key: passed[key] for key in passed if key != "id"}
        return {"type": "function", "function": function, **passed}

    def passes_on(self, key_of_call: str) -> bool:
        """Not just any key, since some templates write out all that a call has."""
        return key_of_call == "id" or (key_of_call in ("namespace", "content_type") and key_of_call in self.known)
