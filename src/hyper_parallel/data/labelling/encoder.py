"""Turning examples into labelled tokens."""

import bisect
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.batch import IGNORE, Media
from hyper_parallel.config import DataConfig
from hyper_parallel.data.documents import Document
from hyper_parallel.data.labelling.answers import RenderedChat
from hyper_parallel.data.labelling.content import Passage, Visual
from hyper_parallel.data.labelling.expansion import Expanded, Expander
from hyper_parallel.data.labelling.fields import UNREAD, Marks, text_of
from hyper_parallel.data.labelling.kinds import Chat, Completion, Example, Text, Tokens
from hyper_parallel.data.labelling.template import ChatTemplate
from hyper_parallel.data.labelling.visuals import visuals_of
from hyper_parallel.data.long_text import LONG_TEXT_CHARACTERS, encode_long
from hyper_parallel.data.media.processor import MediaProcessor
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import ConfigError, DataError

NO_TOWERS = "model.towers=false leaves out what reads them. Remove that key."


class ProcessorNeededError(DataError):
    """The data has to be prepared again from its start, with the processor."""


class Draft(NamedTuple):
    """A text that is ready for the tokenizer."""

    text: str
    labelled: list[tuple[int, int]] | None = None
    """The ranges of characters to train on. None is all of them."""
    add_bos: bool = False
    add_eos: bool = False
    masked: Sequence[tuple[int, int]] = ()
    """The ranges within `labelled` that are only context."""
    expanded: Expanded | None = None


class Encoder:
    """`draft` each example, `tokenize` the drafts together for speed, then make a `document` of each."""

    def __init__(
        self,
        data: DataConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        processor: MediaProcessor | None = None,
        with_media: bool = False,
        has_towers: bool = True,
    ) -> None:
        self._tokenizer: Tokenizer = tokenizer
        self._train_on, self._vocab_size = data.train_on, vocab_size
        self.template: ChatTemplate | None = None
        self._has_processor, self._has_towers = processor is not None, has_towers
        self.is_text_only = False
        """Set once a stream has begun without images, when it is too late to start again."""
        self.expander = Expander(processor, tokenizer, data) if processor and with_media else None
        self.media_of: Callable[[Any], Media] | None = self.expander.processor.media if self.expander else None
        self.marks: Marks = "always" if self.expander else "beside a column" if processor else "never"
        owner = self.expander and self.expander.template_owner
        if owner or (tokenizer is not None and tokenizer.chat_template):
            self.template = ChatTemplate(tokenizer, data.chat_template_kwargs, owner)
        elif data.chat_template_kwargs:
            raise ConfigError("data.chat_template_kwargs is set, but there is no template. Set data.chat_template.")
        self._bos = None if tokenizer is None else _added_bos(tokenizer)
        self._eos: Any = getattr(tokenizer, "eos_token_id", None)
        # Called directly, it spares the lists that transformers makes of every field of every encoding.
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            if data.streaming:  # it is used on a thread, while the owner's own calls may turn truncation on
                self._backend = copy.deepcopy(self._backend)
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = getattr(tokenizer, "split_special_tokens", False)

    def draft(self, example: Example, record: Record, events: set[str]) -> Draft | Tokens:
        """It adds to `events` what to count about the example."""
        if visuals := visuals_of(example):
            self._check_can_read(visuals[0])
        if isinstance(example, Tokens):
            if self.expander:
                self.expander.refuse_placeholders(example.input_ids)
            return example
        if self._tokenizer is None:
            raise DataError("this record needs a tokenizer, but the model has none. Add one to it, or give input_ids.")
        draft = self._draft_chat(example, events) if isinstance(example, Chat) else self._draft_plain(example)
        if self.expander:
            draft = self._expanded(self.expander, draft, example, record)
        if draft.add_eos and self._eos is None:
            raise DataError("the tokenizer has no EOS token to end this text with. Set its eos_token.")
        if draft.labelled is not None and self._backend is None:
            raise DataError(
                f"{type(self._tokenizer).__name__} cannot tell which tokens belong to the answer. "
                "Use data.train_on=all, or give input_ids and labels."
            )
        return draft

    def tokenize(self, drafts: Sequence[Draft | Tokens]) -> list[Any]:
        """What `document` needs beside each draft."""
        texts = [draft for draft in drafts if isinstance(draft, Draft)]
        if not texts:
            encodings = []
        elif self._backend is None:
            encodings = [self._tokenizer.encode(draft.text, add_special_tokens=False, verbose=False) for draft in texts]
        else:
            needs_offsets = any(draft.labelled is not None for draft in texts)
            encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
            short = [draft.text for draft in texts if len(draft.text) <= LONG_TEXT_CHARACTERS]
            batch = iter(encode(short, add_special_tokens=False))
            encodings = [
                encode_long(self._backend, draft.text, draft.labelled is not None)
                if len(draft.text) > LONG_TEXT_CHARACTERS
                else next(batch)
                for draft in texts
            ]
        results = iter(encodings)
        return [next(results) if isinstance(draft, Draft) else None for draft in drafts]

    def document(self, draft: Draft | Tokens, encoding: Any) -> Document:
        if isinstance(draft, Tokens):
            self._check("token", draft.input_ids)
            self._check("label", list(set(draft.labels or ()) - {IGNORE}))
            return Document(_array(draft.input_ids), None if draft.labels is None else _array(draft.labels))
        ids = encoding if self._backend is None else encoding.ids
        ranges = [_tokens_in(encoding, draft.text, *characters) for characters in draft.labelled or ()]
        if gains_bos := draft.add_bos and self._bos is not None and list(ids[:1]) != [self._bos]:
            ids.insert(0, self._bos)
            ranges = [(first + 1, end + 1) for first, end in ranges]
        ends_with_labelled_eos = list(ids[-1:]) == [self._eos] and all(first < end for first, end in ranges)
        if draft.add_eos and not ends_with_labelled_eos:
            ranges.append((len(ids), len(ids) + 1))
            ids.append(self._eos)
        tokens = _array(ids)
        if len(tokens) and tokens.max() >= self._vocab_size:
            self._check("token", ids, is_from_text=True)
        media = self.expander.stretches(tokens, draft.expanded.items) if self.expander and draft.expanded else []
        if draft.labelled is None and not media:
            return Document(tokens, None)
        labels = tokens.copy() if draft.labelled is None else np.full(len(tokens), IGNORE, dtype=np.int32)
        for first, end in ranges:
            labels[first:end] = tokens[first:end]
        for characters in draft.masked:
            first, end = _tokens_masked_by(encoding, draft.text, *characters)
            labels[gains_bos + first : gains_bos + end] = IGNORE
        for stretch in media:
            labels[stretch.start : stretch.start + stretch.length] = IGNORE
        return Document(tokens, labels, media=media)

    def _check_can_read(self, visual: Visual) -> None:
        has = f"this record has {'an image' if visual.kind == 'image' else 'a video'}, but"
        if not self._has_processor:
            raise DataError(
                f"{has} the model has no processor for images. Choose a vision-language model. If a column such as "
                f"`{visual.kind}s` or `{visual.kind}` has nothing to do with training, name it in data.ignore_fields."
            )
        if not self._has_towers:
            raise DataError(f"{has} {NO_TOWERS}")
        if self.is_text_only:
            raise DataError(f"{has} the stream began with none, so the run has no towers. Set model.towers=true.")
        if not self.expander:
            raise ProcessorNeededError

    @staticmethod
    def _expanded(expander: Expander, draft: Draft, example: Text | Completion | Chat, record: Record) -> Draft:
        expanded = expander.expanded(draft.text, example, record)
        labelled = None if draft.labelled is None else expanded.moved(draft.labelled)
        add_bos = draft.add_bos or (isinstance(example, Chat) and bool(draft.text) and expander.adds_bos)
        return Draft(expanded.text, labelled, add_bos, draft.add_eos, expanded.moved(draft.masked), expanded)

    def _check(self, kind: str, ids: list[int], is_from_text: bool = False) -> None:
        if ids and not 0 <= (wrong := min(ids) if min(ids) < 0 else max(ids)) < self._vocab_size:
            spelling = f" ({self._tokenizer.convert_ids_to_tokens(wrong)!r})" if is_from_text else ""
            remedy = "Resize the model's embeddings." if is_from_text else "Tokenize with the model's own tokenizer."
            raise DataError(
                f"the {kind} {wrong}{spelling} is outside the model's vocabulary of {self._vocab_size} tokens. {remedy}"
            )

    def _draft_plain(self, example: Text | Completion) -> Draft:
        start = example.text if isinstance(example, Text) else example.prompt
        if self.expander and example.between:
            start = self.expander.with_marks(Passage(start, (), example.between))
        if isinstance(example, Text):
            is_empty = not start or start.isspace()
            return Draft("") if is_empty else Draft(start, add_bos=example.starts, add_eos=example.ends)
        text = start + example.completion
        labelled = None if self._train_on == "all" else [(len(start), len(text))]
        return Draft(text, labelled, add_bos=True, add_eos=True)

    def _draft_chat(self, chat: Chat, events: set[str]) -> Draft:
        if self.template is None and self._has_processor and not (self.expander or self.is_text_only):
            raise ProcessorNeededError  # which may have one
        if self.template is None:
            raise DataError(
                "this is a chat, but the tokenizer has no chat template. "
                "Set data.chat_template to a Jinja file, or to a model to borrow the template from."
            )
        if not chat.messages:
            return Draft("")
        rendered, is_all = RenderedChat(self.template, chat), self._train_on == "all"
        turns = [
            turn
            for turn, message in enumerate(chat.messages)
            if message.role == "assistant" and (is_all or turn >= chat.prompt_messages)
            if message.is_trained is not False
        ]
        turns = turns[-1:] if self._train_on == "last" else turns
        answers = [rendered.whole(turn) if is_all else rendered.answer(turn) for turn in turns]
        masked = [each for turn, answer in zip(turns, answers, strict=True) for each in rendered.masked(turn, answer)]
        if is_all:
            masked += [each for turn in set(range(len(chat.messages))) - {*turns} for each in rendered.untrained(turn)]
        trained = [chat.messages[turn] for turn in turns]
        happenings = {
            "chat": True,
            "endless": not all(answer.has_end_token for answer in answers),
            "unseen tools": chat.tools and not self.template.writes_tools,
            "unseen reasoning": not all(answer.has_reasoning for answer in answers),
            "unseen context": rendered.lacks_context,
            "trained context": not is_all and any(m.is_trained and m.role != "assistant" for m in chat.messages),
            "blank answer": any(not message.content.strip() and not message.makes_calls for message in trained),
        }
        events.update(event for event, happened in happenings.items() if happened)
        events.update(UNREAD + field for field in self.template.unread_fields(chat, rendered.as_written))
        labelled = [span for answer in answers for span in answer.spans]
        if is_all:
            labelled = [(0, len(rendered.text))]
        return Draft(text_of(rendered.text, "messages"), None if is_all and not masked else labelled, masked=masked)


def _array(ids: list[int]) -> NDArray[np.int32]:
    return np.array(ids, dtype=np.int32)


def _tokens_in(encoding: Any, text: str, start: int, end: int) -> tuple[int, int]:
    """The range of the tokens that hold any of these characters."""
    if start >= end:
        return 0, 0
    tokens, characters_of = range(len(encoding)), encoding.token_to_chars
    first = bisect.bisect_right(tokens, start, key=lambda token: characters_of(token)[1])
    last = bisect.bisect_left(tokens, end, first, key=lambda token: characters_of(token)[0])
    if first < last and characters_of(first)[0] < start and text[start : characters_of(first)[1]].isspace():
        first += 1  # the prompt's last token, which took in the space that the answer starts with
    return first, last


def _tokens_masked_by(encoding: Any, text: str, start: int, end: int) -> tuple[int, int]:
    """Not the word after these characters, if all that it holds of them is the space before it."""
    first, last = _tokens_in(encoding, text, start, end)
    if first < last:
        token_start, token_end = encoding.token_to_chars(last - 1)
        last -= token_end > end and not text[token_start:end].strip()
    return first, last


def _added_bos(tokenizer: Tokenizer) -> int | None:
    """The BOS token, if the tokenizer puts it before a text. Many name one that they never add."""
    plain, special = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    return tokenizer.bos_token_id if special[: len(plain) + 1] == [tokenizer.bos_token_id, *plain] else None
