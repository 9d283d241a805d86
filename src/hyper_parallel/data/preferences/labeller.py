"""From pairs and judged answers to documents, with TRL's tokens and labels. A record is kept or dropped whole."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.batch import IGNORE
from hyper_parallel.config import DataConfig
from hyper_parallel.data.documents import Document
from hyper_parallel.data.labelling.encoder import Draft, Encoder
from hyper_parallel.data.labelling.fields import UNREAD, Reading, decoded
from hyper_parallel.data.labelling.kinds import Chat, Tokens
from hyper_parallel.data.labelling.labeller import Drafted, Labeller
from hyper_parallel.data.labelling.numbers import field_values
from hyper_parallel.data.preferences.forms import Answered, answers_of
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.schema import FieldSchema
from hyper_parallel.errors import DataError


class PreferenceLabeller(Labeller):
    """A record's drafts are its answers with their prompts, and then the text before them, where that differs once."""

    def _draft(self, record: Record, reading: Reading) -> Drafted | None:
        schema = self.schema
        if is_judged := schema.records == "judged":
            del reading.for_objective["label"]  # it has other names and spellings, and a pair implies it
        answers = answers_of(record, self._columns, reading, self._encoder.template is not None, schema.records)
        if not answers:
            return None
        if schema.needs_endings and f"{UNREAD}'margin'" in {event.lower() for event in reading.events}:
            raise DataError(
                "`margin` asks for a least difference between the rewards, and this objective takes none. To train "
                "without it, set data.ignore_fields=[margin]. An objective can take it as one of its document_fields."
            )
        drafts = [self._draft_answer(example, record, reading.events) for example, _ in answers]
        given = _by_answer(reading.for_objective, len(answers))
        values = [
            field_values(own | ({"label": verdict} if is_judged else {}), schema, reading.events)
            for own, (_, verdict) in zip(given, answers, strict=True)
        ]
        prompts = dict.fromkeys(filter(None, map(_prompt_of, drafts)))
        return Drafted([*drafts, *prompts], values)

    def _draft_answer(self, example: Answered, record: Record, events: set[str]) -> Draft | Tokens:
        draft = self._encoder.draft(example, record, events)
        if isinstance(example, Chat) and isinstance(draft, Draft) and draft.labelled:
            last, (*spans, (start, _)) = example.messages[-1], draft.labelled
            if last.role == "assistant" and last.is_trained is not False and not last.results:
                return draft._replace(labelled=[*spans, (start, len(draft.text))])  # and what follows the end token
        return draft

    def _finish(self, drafted: Drafted, documents: list[Document], counts: Counter[str]) -> list[Document]:
        count = len(drafted.values)
        drafts, answers = drafted.drafts[:count], documents[:count]
        prompts = {draft: each.tokens for draft, each in zip(drafted.drafts[count:], documents[count:], strict=True)}
        self._label_from_first_change(drafts, answers, prompts)
        answers = [
            self._with_fields(answer, draft, values)
            for answer, draft, values in zip(answers, drafts, drafted.values, strict=True)
        ]
        if self.schema.records == "judged" and any(map(_has_image_in_answer, answers)):
            raise DataError("this answer has an image, and may be scored after another prompt. Move it to the prompt.")
        answers = self._fit_together(answers, counts)
        if self.schema.records == "judged":
            counts.update("good" if answer.fields["label"] else "bad" for answer in answers)
        return answers

    def _label_from_first_change(
        self, drafts: Sequence[Draft | Tokens], answers: Sequence[Document], prompts: Mapping[Any, NDArray[np.int32]]
    ) -> None:
        """An answer can change the prompt's last tokens, which are then part of it, and of the other in its pair."""
        starts = [
            _common_length(prompts[prompt], answer.tokens) if (prompt := _prompt_of(draft)) else len(answer.tokens)
            for draft, answer in zip(drafts, answers, strict=True)
        ]
        if self.schema.records == "pairs" and len(prompts) == 1:
            starts = [min(starts)] * len(starts)
        for draft, (tokens, labels, *_), start in zip(drafts, answers, starts, strict=True):
            if labels is not None and _prompt_of(draft):
                first = int(np.argmax(labels != IGNORE))
                labels[start:first] = tokens[start:first]

    def _fit_together(self, answers: list[Document], counts: Counter[str]) -> list[Document]:
        seq_len, length = self._data.seq_len, max(len(answer.tokens) for answer in answers)
        if not all(answer.labelled_tokens for answer in answers):
            counts["unlabelled answer"] += 1
            return []
        if _are_equal(answers):
            counts["equal"] += 1
            return []
        if length <= seq_len:
            return answers
        if self._data.overlong == "error":
            raise DataError(
                f"the prompt and {'the longer' if len(answers) > 1 else 'its'} answer have {length} tokens, but "
                f"data.seq_len={seq_len}. Raise data.seq_len, or set data.overlong to truncate or drop."
            )
        answers = [answer.part(0, answer.cut_before(seq_len)) for answer in answers]
        if self._data.overlong == "drop":
            fate = "drop"
        elif not all(answer.labelled_tokens > 0 for answer in answers):
            fate = "long prompt"
        else:
            fate = "equal when cut" if _are_equal(answers) else "truncate"
        counts[fate] += 1
        return answers if fate == "truncate" else []


def labeller_for(data: DataConfig, encoder: Encoder, columns: Mapping[Any, str], schema: FieldSchema) -> Labeller:
    return (Labeller if schema.records == "text" else PreferenceLabeller)(data, encoder, columns, schema)


def _has_image_in_answer(answer: Document) -> bool:
    return bool(answer.media) and answer.part(0, answer.media[-1].start).labelled_tokens > 0


def _prompt_of(draft: Draft | Tokens) -> Draft | None:
    """Marks within an answer say for themselves where its labels start."""
    if isinstance(draft, Tokens) or not draft.labelled or draft.masked:
        return None
    return Draft(draft.text[: draft.labelled[0][0]], add_bos=draft.add_bos)


def _by_answer(given: Mapping[str, Any], answers: int) -> list[dict[str, Any]]:
    """An objective's field of a pair is a number for both answers, or a list with an entry for each."""
    if answers == 1:
        return [dict(given)]
    both = {}
    for name, raw in given.items():
        value = decoded(raw.lower()) if isinstance(raw, str) else raw
        both[name] = value if isinstance(value, list) else [raw, raw]
        if len(both[name]) != answers:
            raise DataError(
                f"`{name}` has {len(both[name]):,} entries. In a pair it should be one number for both answers, or a "
                "list of two entries: the chosen answer's, and the rejected one's."
            )
    return [{name: each[side] for name, each in both.items()} for side in range(answers)]


def _common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))


def _are_equal(answers: Sequence[Document]) -> bool:
    if len(answers) != 2 or not np.array_equal(answers[0].tokens, answers[1].tokens):
        return False
    return [each.key for each in answers[0].media] == [each.key for each in answers[1].media]
