"""The rows that both sides of a comparison run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, cycle, islice

import numpy as np

from hyper_parallel.batch import Batch, PlacedMedia, Records
from hyper_parallel.config import RunConfig
from hyper_parallel.data import IGNORE, PreparedData, Row, collate
from hyper_parallel.errors import ObjectiveError
from hyper_parallel.objectives import Objective, Outputs
from hyper_parallel.objectives.base import batch_for

SHORT_ROW = 96
_SHORT_DOCUMENT = 8
_DIFFERENT_SHARES = 3
_MOST_SUMMED_IN_BF16 = 32
_STEPS_SEARCHED = 100


def row_count(config: RunConfig, is_separable: bool) -> int:
    """Enough for accumulation and a full pipeline. Ranks get unequal numbers, unless rows may belong together."""
    strategy = config.parallel
    at_once = config.train.micro_batch * strategy.dp_replicate * int(strategy.dp_shard)
    return at_once * strategy.pp + (1 if is_separable else at_once)


def first_rows(data: PreparedData, count: int) -> list[Row]:
    """From the first step of that many rows that has a label, and an image too if an early one has."""
    steps = (step.rows for step in data.steps(count) if any((row.shift_labels >= 0).any() for row in step.rows))
    first = next(steps)
    early = chain([first], islice(steps, _STEPS_SEARCHED * data.has_media))
    return next((rows for rows in early if any(row.media for row in rows)), first)


def dealt_rows(config: RunConfig, tokens: np.ndarray, records: Records = "text") -> list[Row]:
    """Made-up rows for any number of ranks. Few differ, so that the stock model has little to run."""
    ranks = config.parallel.dp_replicate * int(config.parallel.dp_shard)
    each, shares = config.train.micro_batch * config.parallel.pp, min(ranks, _DIFFERENT_SHARES)
    last, *rows = synthetic_rows(each * shares + 1, SHORT_ROW, tokens, bool(config.data.packing), records)
    dealt = [rows[turn * shares + rank % shares] for turn in range(each) for rank in range(ranks)]
    # A sum in bf16 stops growing after a few hundred like terms.
    return [*dealt[: _MOST_SUMMED_IN_BF16 if config.train.precision == "bf16" else None], last]


def synthetic_rows(
    count: int, length: int, tokens: np.ndarray, is_packed: bool = True, records: Records = "text"
) -> list[Row]:
    """Rows of unequal, odd lengths, whose first tokens have no label."""
    random, rows = np.random.default_rng(0), []
    for index in range(count):
        size = max(2, (length - 1) - 2 * index % (length // 2 + 1))
        first = size // 3 * is_packed
        if records != "text":
            rows.append(_answers([first, size - first] if is_packed else [size], records, tokens, random))
            continue
        positions = np.concatenate([np.arange(first), np.arange(size - first)])
        rows.append(_labelled(random.choice(tokens, size), positions, np.arange(size) >= size // 4))
    return rows


def _answers(lengths: Sequence[int], records: Records, tokens: np.ndarray, random: np.random.Generator) -> Row:
    """A record for each length: a prompt with an answer, or with each of two that differ in length."""
    documents = []
    for length in lengths:
        prompt = random.choice(tokens, max(1, length // 3))
        for size in (length // 2, length // 4)[: _documents_in(records)][:: random.choice([1, -1])]:
            documents.append((np.append(prompt, random.choice(tokens, max(1, size))), len(prompt)))
    positions = [np.arange(len(ids)) for ids, _ in documents]
    predicts = [places >= prompt - 1 for places, (_, prompt) in zip(positions, documents, strict=True)]
    return _labelled(*map(np.concatenate, ([ids for ids, _ in documents], positions, predicts)))


def with_endings(rows: Sequence[Row], token: int) -> list[Row]:
    """Each document then ends with `token`. A row that is there several times stays one object."""

    def ended(row: Row) -> Row:
        return _with_ids(row, np.where(np.roll(row.position_ids, -1) == 0, token, row.input_ids))

    made = {row: ended(row) for row in dict.fromkeys(rows)}
    return [made[row] for row in rows]


def with_made_up_fields(rows: Sequence[Row], objective: Objective) -> list[Row]:
    """Values that can be weights, rewards or probabilities. A row that is there several times stays one object."""
    random, judgements = np.random.default_rng(0), cycle([True, False])

    def drawn(names: Sequence[str], size: int) -> dict[str, np.ndarray]:
        return {name: random.uniform(0.1, 1, size).astype(np.float32) for name in names}

    def filled(row: Row) -> Row:
        by_document = drawn(objective.document_fields, len(places_by_document(row)))
        if objective.records == "judged" and "label" in by_document:
            by_document["label"] = np.array(list(islice(judgements, len(by_document["label"]))))
        return replace(row, token_fields=drawn(objective.token_fields, len(row)), document_fields=by_document)

    made = {row: filled(row) for row in dict.fromkeys(rows)}
    return [made[row] for row in rows]


def shortened(
    row: Row, length: int, tokens: np.ndarray, keeps_documents: bool = False, records: Records = "text"
) -> Row:
    """For a shrunk model: the stretch of `row`, or of each document, that ends with its last label, in `tokens`.

    An answer keeps the end of its prompt too, which is the same for both of a pair. Images become text.
    """
    stretches = places_by_document(row) if keeps_documents or records != "text" else [np.arange(len(row))]
    length, kept = max(length // len(stretches), min(length, _SHORT_DOCUMENT)), []
    for record in _by_record(stretches, records):
        predicting = [np.flatnonzero(row.shift_labels[places] != IGNORE) for places in record]
        prompt = 0 if records == "text" else min((each[0] + 1 for each in predicting if len(each)), default=0)
        for places, own in zip(record, predicting, strict=True):
            start, answer = places[:prompt][-(length // 2) :], places[prompt : own[-1] + 2 if len(own) else None]
            kept.append(np.append(start, answer[len(start) - length :]))
    cut = tokens_at(replace(row, media=()), kept)
    return _with_ids(cut, tokens[cut.input_ids % len(tokens)])


def split(row: Row, records: Records = "text") -> list[Row]:
    """A row for each record."""
    return [tokens_at(row, record) for record in _by_record(places_by_document(row), records)]


def places_by_document(row: Row) -> list[np.ndarray]:
    return np.split(np.arange(len(row)), np.flatnonzero(row.position_ids == 0)[1:])


def tokens_at(row: Row, stretches: Sequence[np.ndarray]) -> Row:
    """These stretches end to end, with their fields and images. Each starts a document."""
    places = np.concatenate(stretches)
    positions = np.concatenate([np.minimum(row.position_ids[each], np.arange(len(each))) for each in stretches])
    documents = np.cumsum(row.position_ids == 0)[places[positions == 0]] - 1
    by_token = {name: values[places] for name, values in row.token_fields.items()}
    by_document = {name: values[documents] for name, values in row.document_fields.items()}
    media = [PlacedMedia(int(at), each) for start, each in row.media for at in np.flatnonzero(places == start)]
    return Row(row.input_ids[places], row.shift_labels[places], positions, by_token, by_document, media)


def joined(rows: Sequence[Row]) -> Row:
    starts = accumulate(map(len, rows), initial=0)
    return Row(
        np.concatenate([row.input_ids for row in rows]),
        np.concatenate([row.shift_labels for row in rows]),
        np.concatenate([row.position_ids for row in rows]),
        {name: np.concatenate([row.token_fields[name] for row in rows]) for name in rows[0].token_fields},
        {name: np.concatenate([row.document_fields[name] for row in rows]) for name in rows[0].document_fields},
        [PlacedMedia(start + at, each) for start, row in zip(starts, rows, strict=False) for at, each in row.media],
    )


def relabelled(rows: Sequence[Row], objective: Objective) -> Sequence[Row]:
    """A micro-batch, with the labels and the fields that the objective gives it."""
    if type(objective).relabel is Objective.relabel:
        return rows
    batch, found, documents = batch_for(objective, collate(rows)), [], 0
    for places in batch.places_by_row():
        ids, targets, positions = (each.flatten()[places] for each in (batch.input_ids, batch.targets, batch.positions))
        own = slice(documents, documents := documents + int((positions == 0).sum()))
        by_token = {name: each.flatten(0, 1)[places].numpy() for name, each in batch.token_fields.items()}
        by_document = {name: each[own].numpy() for name, each in batch.document_fields.items()}
        media = batch.media.placed(places) if batch.media else ()
        found.append(Row(ids.numpy(), targets.numpy(), positions.numpy(), by_token, by_document, media))
    return found


def batch_of(rows: Sequence[Row], objective: Objective) -> Batch:
    """Of rows that are `relabelled`."""
    fields = (*objective.token_fields, *rows[0].token_fields), (*objective.document_fields, *rows[0].document_fields)
    return Batch.parse(collate(rows), *fields)


def failure_on(micro_batches: Iterable[Sequence[Row]], objective: Objective, vocabulary: int) -> str | None:
    """A right objective may need real values, such as indices. On the host, a wrong index harms no device."""
    for rows in micro_batches:
        try:
            batch = batch_for(objective, collate(rows))
            ones = batch.labelled.float()
            found = {"logprobs": -ones, "reference_logprobs": -2 * ones, "cross_entropy": ones.sum()}
            found["logits"] = ones[..., None].expand(-1, -1, vocabulary)
            outputs = Outputs(**{name: found.get(name, ones).clone() for name in objective.needs})
            totals = [*objective.counts(batch), *["mismatched"] * objective.scores_mismatched]
            objective.loss(outputs, batch, dict.fromkeys(totals, 1))
        except ObjectiveError:
            raise
        except (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError) as error:
            return f"fails on rows that are made up or shortened ({type(error).__name__}: {error})"
    return None


def _documents_in(records: Records) -> int:
    return 2 if records == "pairs" else 1


def _by_record(documents: Sequence[np.ndarray], records: Records) -> list[Sequence[np.ndarray]]:
    size = _documents_in(records)
    return [documents[start : start + size] for start in range(0, len(documents), size)]


def _with_ids(row: Row, input_ids: np.ndarray) -> Row:
    labels = _labelled(input_ids, row.position_ids, row.shift_labels != IGNORE).shift_labels
    return replace(row, input_ids=input_ids, shift_labels=labels)


def _labelled(input_ids: np.ndarray, positions: np.ndarray, is_labelled: np.ndarray) -> Row:
    has_next = np.append(positions[1:] != 0, False)
    return Row(input_ids, np.where(is_labelled & has_next, np.roll(input_ids, -1), IGNORE), positions)
