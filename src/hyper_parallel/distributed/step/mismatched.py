"""Each prompt of a step with another record's answer, from which KTO estimates its baseline."""

import hashlib
import json
import math
from collections.abc import Sequence
from itertools import accumulate, groupby, islice, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hyper_parallel.batch import IGNORE, Batch, PlacedMedia
from hyper_parallel.core.communication.agreement import on_all_ranks
from hyper_parallel.core.communication.collectives import groups_of, reduce_over
from hyper_parallel.distributed.apply import parallelism_of, plan_of
from hyper_parallel.distributed.step.frozen import as_reference, logprobs_at_head, scoring
from hyper_parallel.errors import DataError
from hyper_parallel.models.media.layout import are_pixels
from hyper_parallel.platform import get_platform

Labelled = tuple[list[int], list[int]]
"""A document's `input_ids` and `labels`. Its answer starts at the first label."""
_WithMedia = tuple[Labelled, Sequence[PlacedMedia]]


def mismatched(
    documents: Sequence[Labelled], positions: float = math.inf, images: Sequence[str] = ()
) -> list[Labelled]:
    """Each prompt with the answer of the document before it, in an order that only their content decides.

    It is the order of a hash, since sorting would bring the answers to one prompt together. An answer is cut where
    it passes both the model's `positions` and the longest of the `documents`. `images` has
    the keys of each one's, joined.
    """
    contents = [json.dumps(each) + keys for each, keys in zip_longest(documents, images, fillvalue="")]
    order = sorted(range(len(documents)), key=lambda at: hashlib.sha256(contents[at].encode()).digest())
    before = dict(zip(order, order[-1:] + order[:-1], strict=True))
    starts = [next((at for at, label in enumerate(labels) if label != IGNORE), len(ids)) for ids, labels in documents]
    end = None if positions == math.inf else max([int(positions), *(len(ids) for ids, _ in documents)])

    def joined(own: int, other: int) -> Labelled:
        ids, labels = (documents[own][part][: starts[own]] + documents[other][part][starts[other] :] for part in (0, 1))
        return ids[:end], labels[:end]

    return [joined(own, before[own]) for own in range(len(documents))]


def positions_of(*models: nn.Module) -> float:
    """The most that all of these transformers models know."""
    configs = (model.config.get_text_config(decoder=True) for model in models)  # type: ignore[operator, union-attr]
    limits = (getattr(config, "max_position_embeddings", None) or 0 for config in configs)
    return min((limit for limit in limits if limit > 0), default=math.inf)


def mismatched_total(model: nn.Module, reference: nn.Module | None, batches: Sequence[Batch]) -> float:
    """All ranks call it. The sum of the model's log-probabilities less the reference's, over the whole step."""
    meshes, data_rank = parallelism_of(model).meshes, plan_of(model).data_rank(get_platform().get_rank())
    data_ranks = groups_of(meshes.named["dp_replicate", "dp_shard"])
    rows_by_batch = list(map(_rows_of, batches))

    def own_share() -> tuple[int, list[tuple[Labelled, str]]]:
        for batch in batches:
            is_one = batch.media and not all(map(batch.media.are_whole_in, batch.places_by_document()))
            if is_one or any(map(are_pixels, batch.extras.values())):
                raise DataError(
                    "Each prompt is to get another answer, and a micro-batch has the pixels of all its prompts in one "
                    "tensor. Train with Run, which keeps images apart."
                )
        return data_rank, [_described(*each) for rows in rows_by_batch for row in rows for each in row]

    shares = dict(on_all_ranks(own_share, data_ranks))
    # In one order on all ranks, since equal records take their places by it.
    everyones = [document for rank in sorted(shares) for document in shares[rank]]
    positions = positions_of(model, model if reference is None else reference)
    swapped = islice(
        mismatched([document for document, _ in everyones], positions, [keys for _, keys in everyones]),
        sum(len(shares[rank]) for rank in range(data_rank)),
        None,
    )
    batches = [
        _packed([[(next(swapped), placed) for _, placed in row] for row in rows]) for rows in rows_by_batch if rows
    ]

    with as_reference(model, reference) as scorer:
        theirs = logprobs_at_head(scorer, batches)
    with scoring(model):
        ours = logprobs_at_head(model, batches)
    zero = torch.zeros((), device=get_platform().device)
    total = sum(((mine - other).sum() for mine, other in zip(ours, theirs, strict=True)), zero)
    return reduce_over(total, data_ranks + groups_of(meshes.named["pp"])).item()


def _described(document: Labelled, placed: Sequence[PlacedMedia]) -> tuple[Labelled, str]:
    """Without pixels, which stay with their prompt."""
    if placed and any(label != IGNORE for label in document[1][: placed[-1].start + len(placed[-1].media)]):
        raise DataError("An image comes after a labelled token, and each prompt is to get another answer. Move it.")
    return document, "".join(each.media.key for each in placed)


def _rows_of(batch: Batch) -> list[list[_WithMedia]]:
    ids, labels = batch.input_ids.flatten(), batch.labels.flatten()
    by_row = groupby(batch.places_by_document(), lambda places: int(places[0]) // batch.input_ids.size(1))
    placed = batch.media.placed if batch.media else lambda _: []
    return [[((ids[own].tolist(), labels[own].tolist()), placed(own)) for own in row] for _, row in by_row]


def _packed(rows: Sequence[Sequence[_WithMedia]]) -> Batch:
    columns = [[(ids, labels, list(range(len(ids))), [1] * len(ids)) for (ids, labels), _ in row] for row in rows]

    def column(part: int, padding: int = 0) -> Tensor:
        lines = [torch.tensor([value for each in row for value in each[part]], device="cpu") for row in columns]
        return pad_sequence(lines, batch_first=True, padding_value=padding)

    inputs: dict[str, Any] = {
        "input_ids": column(0),
        "labels": column(1, IGNORE),
        "attention_mask": column(3),
        "media": list(map(_media_of, rows)),
    }
    return Batch.parse(inputs | ({"position_ids": column(2)} if max(map(len, rows)) > 1 else {}))


def _media_of(row: Sequence[_WithMedia]) -> list[PlacedMedia]:
    firsts = accumulate((len(ids) for (ids, _), _ in row), initial=0)
    return [
        PlacedMedia(first + start, media) for first, (_, own) in zip(firsts, row, strict=False) for start, media in own
    ]
