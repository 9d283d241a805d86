"""The rows that both sides of a comparison run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hyper_parallel.batch import Batch
from hyper_parallel.config import RunConfig
from hyper_parallel.data import IGNORE, PreparedData, Row, collate
from hyper_parallel.errors import ObjectiveError
from hyper_parallel.objectives import Objective, Outputs

SHORT_ROW = 96
_SHORT_DOCUMENT = 8
_DIFFERENT_SHARES = 3
_MOST_SUMMED_IN_BF16 = 32


def row_count(config: RunConfig, is_separable: bool) -> int:
    """Enough for accumulation and a full pipeline. Ranks get unequal numbers, unless rows may belong together."""
    strategy = config.parallel
    at_once = config.train.micro_batch * strategy.dp_replicate * int(strategy.dp_shard)
    return at_once * strategy.pp + (1 if is_separable else at_once)


def first_rows(data: PreparedData, count: int) -> list[Row]:
    """From the first step of that many rows that has a label."""
    return next(step.rows for step in data.steps(count) if any((row.shift_labels >= 0).any() for row in step.rows))


def dealt_rows(config: RunConfig, tokens: np.ndarray) -> list[Row]:
    """Made-up rows for any number of ranks. Few differ, so that the stock model has little to run."""
    ranks = config.parallel.dp_replicate * int(config.parallel.dp_shard)
    each, shares = config.train.micro_batch * config.parallel.pp, min(ranks, _DIFFERENT_SHARES)
    last, *rows = synthetic_rows(each * shares + 1, SHORT_ROW, tokens, bool(config.data.packing))
    dealt = [rows[turn * shares + rank % shares] for turn in range(each) for rank in range(ranks)]
    # A sum in bf16 stops growing after a few hundred like terms.
    return [*dealt[: _MOST_SUMMED_IN_BF16 if config.train.precision == "bf16" else None], last]


def synthetic_rows(count: int, length: int, tokens: np.ndarray, is_packed: bool = True) -> list[Row]:
    """Rows of unequal, odd lengths, whose first tokens have no label."""
    random, rows = np.random.default_rng(0), []
    for index in range(count):
        size = max(2, (length - 1) - 2 * index % (length // 2 + 1))
        first = size // 3 * is_packed
        positions = np.concatenate([np.arange(first), np.arange(size - first)])
        rows.append(_labelled(random.choice(tokens, size), positions, np.arange(size) >= size // 4))
    return rows


def with_made_up_fields(rows: Sequence[Row], objective: Objective) -> list[Row]:
    """Values that can be weights, rewards or probabilities. A row that is there several times stays one object."""
    random = np.random.default_rng(0)

    def drawn(names: Sequence[str], size: int) -> dict[str, np.ndarray]:
        return {name: random.uniform(0.1, 1, size).astype(np.float32) for name in names}

    def filled(row: Row) -> Row:
        by_document = drawn(objective.document_fields, len(places_by_document(row)))
        return replace(row, token_fields=drawn(objective.token_fields, len(row)), document_fields=by_document)

    made = {row: filled(row) for row in dict.fromkeys(rows)}
    return [made[row] for row in rows]


def shortened(row: Row, length: int, tokens: np.ndarray, keeps_documents: bool = False) -> Row:
    """For a shrunk model: the stretch of `row`, or of each document, that ends with its last label, in `tokens`."""
    stretches, kept = places_by_document(row) if keeps_documents else [np.arange(len(row))], []
    length = max(length // len(stretches), min(length, _SHORT_DOCUMENT))
    for places in stretches:
        labelled = places[row.shift_labels[places] != IGNORE]
        kept.append((places[places <= labelled[-1] + 1] if len(labelled) else places)[-length:])
    cut = tokens_at(row, kept)
    input_ids = tokens[cut.input_ids % len(tokens)]
    labels = _labelled(input_ids, cut.position_ids, cut.shift_labels != IGNORE).shift_labels
    return replace(cut, input_ids=input_ids, shift_labels=labels)


def places_by_document(row: Row) -> list[np.ndarray]:
    return np.split(np.arange(len(row)), np.flatnonzero(row.position_ids == 0)[1:])


def tokens_at(row: Row, stretches: Sequence[np.ndarray]) -> Row:
    """These stretches end to end, with their fields. Each starts a document."""
    places = np.concatenate(stretches)
    positions = np.concatenate([np.minimum(row.position_ids[each], np.arange(len(each))) for each in stretches])
    documents = np.cumsum(row.position_ids == 0)[places[positions == 0]] - 1
    by_token = {name: values[places] for name, values in row.token_fields.items()}
    by_document = {name: values[documents] for name, values in row.document_fields.items()}
    return Row(row.input_ids[places], row.shift_labels[places], positions, by_token, by_document)


def batch_of(rows: Sequence[Row], objective: Objective) -> Batch:
    return Batch.parse(collate(rows), objective.token_fields, objective.document_fields)


def failure_on(micro_batches: Iterable[Sequence[Row]], objective: Objective, vocabulary: int) -> str | None:
    """A right objective may need real values, such as indices. On the host, a wrong index harms no device."""
    for batch in (batch_of(rows, objective) for rows in micro_batches):
        ones = batch.labelled.float()
        found = {"logprobs": -ones, "entropy": ones, "cross_entropy": ones.sum()}
        found["logits"] = ones[..., None].expand(-1, -1, vocabulary)
        outputs = Outputs(**{name: found[name].clone() for name in objective.needs})
        try:
            objective.loss(outputs, batch, dict.fromkeys(objective.counts(batch), 1))
        except ObjectiveError:
            raise
        except (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError) as error:
            return f"fails on rows that are made up or shortened ({type(error).__name__}: {error})"
    return None


def _labelled(input_ids: np.ndarray, positions: np.ndarray, is_labelled: np.ndarray) -> Row:
    has_next = np.append(positions[1:] != 0, False)
    return Row(input_ids, np.where(is_labelled & has_next, np.roll(input_ids, -1), IGNORE), positions)
