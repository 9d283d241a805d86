"""What a record may turn out to be."""

from dataclasses import dataclass
from typing import Any

from hyper_parallel.data.labelling.content import Visual
from hyper_parallel.data.labelling.messages import Message


@dataclass(frozen=True)
class Text:
    text: str
    starts: bool = True
    ends: bool = True
    between: tuple[tuple[int, Visual | None], ...] = ()


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str
    between: tuple[tuple[int, Visual | None], ...] = ()
    """In the prompt, as in a `Passage`."""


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
    attention_mask: list[int] | None = None
    """As it was given. What it hides has been removed."""


Example = Text | Completion | Chat | Tokens
