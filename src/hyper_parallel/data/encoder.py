"""Turning examples into labelled tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hyper_parallel.config import DataConfig
from hyper_parallel.data.chat import ChatTemplate
from hyper_parallel.data.examples import Chat, Completion, Example, Text, Tokens
from hyper_parallel.data.rows import IGNORE, Document
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import ConfigError, DataError


class Draft(NamedTuple):
    """A text that is ready for the tokenizer."""

    text: str
    labelled: list[tuple[int, int]] | None = None
    """The ranges of characters to train on. None is all of them."""
    add_bos: bool = False
    add_eos: bool = False
    lacks_end_token: bool = False


class Encoder:
    """`draft` each example, `tokenize` the drafts together for speed, then `check` each result."""

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer: Tokenizer = tokenizer
        self._train_on = data.train_on
        self._vocab_size = vocab_size
        self.template: ChatTemplate | None = None
        if tokenizer is not None and tokenizer.chat_template:
            self.template = ChatTemplate(tokenizer, data.chat_template_kwargs)
        elif data.chat_template_kwargs:
            raise ConfigError("data.chat_template_kwargs is set, but there is no template. Set data.chat_template.")

    def draft(self, example: Example) -> Draft | Tokens:
        if isinstance(example, Tokens):
            return example
        if self._tokenizer is None:
            raise DataError("this record needs a tokenizer, but the model has none. Add one to it, or give input_ids.")
        draft = self._draft_chat(example) if isinstance(example, Chat) else self._draft_plain(example)
        if draft.add_eos and self._tokenizer.eos_token_id is None:
            raise DataError("the tokenizer has no EOS token to end this text with. Set its eos_token.")
        if draft.labelled is not None and not hasattr(self._tokenizer, "backend_tokenizer"):
            raise DataError(
                f"{type(self._tokenizer).__name__} cannot tell which tokens belong to the answer. "
                "Use data.train_on=all, or give input_ids and labels."
            )
        return draft

    def tokenize(self, drafts: Sequence[Draft | Tokens]) -> list[Tokens]:
        texts = [draft.text for draft in drafts if isinstance(draft, Draft)]
        ids, offsets = [], []
        if texts:
            needs_offsets = any(isinstance(draft, Draft) and draft.labelled is not None for draft in drafts)
            encoded = self._tokenizer(
                texts,
                add_special_tokens=False,
                return_attention_mask=False,
                return_offsets_mapping=needs_offsets,
                verbose=False,
            )
            ids, offsets = encoded["input_ids"], encoded.get("offset_mapping", [[]] * len(texts))
        results = zip(ids, offsets, strict=True)
        return [self._label(draft, *next(results)) if isinstance(draft, Draft) else draft for draft in drafts]

    def check(self, tokens: Tokens) -> Document:
        labels = tokens.input_ids if tokens.labels is None else tokens.labels
        for name, ids in (("token", set(tokens.input_ids)), ("label", set(tokens.labels or ()) - {IGNORE})):
            if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
                raise DataError(
                    f"the {name} {min(ids) if min(ids) < 0 else max(ids)} is outside the model's vocabulary of "
                    f"{self._vocab_size} tokens. Tokenize with the model's own tokenizer."
                )
        return Document(np.array(tokens.input_ids, dtype=np.int32), np.array(labels, dtype=np.int32))

    def _draft_plain(self, example: Text | Completion) -> Draft:
        if isinstance(example, Text):
            is_empty = not example.text.strip()
            return Draft("") if is_empty else Draft(example.text, add_bos=example.starts, add_eos=example.ends)
        text = example.prompt + example.completion
        labelled = None if self._train_on == "all" else [(len(example.prompt), len(text))]
        return Draft(text, labelled, add_bos=True, add_eos=True)

    def _draft_chat(self, chat: Chat) -> Draft:
        if self.template is None:
            raise DataError(
                "this is a chat, but the tokenizer has no chat template. "
                "Set data.chat_template to a Jinja file, or to a model to borrow the template from."
            )
        if not chat.messages:
            return Draft("")
        text = self.template.render(chat.messages)
        if self._train_on == "all":
            return Draft(text)
        turns = [
            turn
            for turn, message in enumerate(chat.messages)
            if message["role"] == "assistant" and turn >= chat.prompt_messages
        ]
        answers = self.template.find_answers(chat.messages, text, turns[-1:] if self._train_on == "last" else turns)
        return Draft(
            text,
            labelled=[(answer.start, answer.end) for answer in answers],
            lacks_end_token=not all(answer.has_end_token for answer in answers),
        )

    def _label(self, draft: Draft, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        labels = ids
        if draft.labelled is not None:
            starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
            is_labelled = np.zeros(len(ids), dtype=bool)
            for start, end in draft.labelled:
                if start < end:
                    is_labelled |= (ends > start) & (starts < end)
            labels = np.where(is_labelled, ids, IGNORE).tolist()
        if draft.add_bos and self._bos is not None and ids[:1] != [self._bos]:
            ids, labels = [self._bos, *ids], [IGNORE, *labels]
        if draft.add_eos and labels[-1:] != [eos := self._tokenizer.eos_token_id]:
            ids, labels = [*ids, eos], [*labels, eos]
        return Tokens(ids, labels)

    @cached_property
    def _bos(self) -> int | None:
        """The BOS token, if the tokenizer puts it before a text. Many name one that they never add."""
        bos = self._tokenizer.bos_token_id
        plain, special = (self._tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        return bos if special[: len(plain) + 1] == [bos, *plain] else None
