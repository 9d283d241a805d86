"""A quick look at the first records of the data, which writes no cache."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hyper_parallel.batch import Records
from hyper_parallel.config import DataConfig, ModelConfig, Source
from hyper_parallel.data.batching.packing import rows_of
from hyper_parallel.data.batching.rows import Row
from hyper_parallel.data.given import open_given
from hyper_parallel.data.labelling.encoder import Encoder
from hyper_parallel.data.labelling.examples import example_of
from hyper_parallel.data.labelling.fields import Reading
from hyper_parallel.data.labelling.kinds import Example
from hyper_parallel.data.labelling.labeller import reading_hints
from hyper_parallel.data.labelling.visuals import visuals_of
from hyper_parallel.data.media.processor import load_processor
from hyper_parallel.data.preferences.forms import answers_of
from hyper_parallel.data.preferences.labeller import labeller_for
from hyper_parallel.data.reading.chunks import Chunk
from hyper_parallel.data.reading.data_sets import open_on_hub
from hyper_parallel.data.reading.records import Bookmark, Piece, Record
from hyper_parallel.data.reading.sources import TRAIN_SPLITS, OpenSource, open_source, resolve_hub_sources
from hyper_parallel.data.schema import FieldSchema
from hyper_parallel.data.tokenizer import load_tokenizer
from hyper_parallel.errors import DataError

_RECORDS = 128
_ANY_TOKEN = 1 << 31


def sample_rows(
    model: ModelConfig,
    data: DataConfig,
    *,
    token_fields: Sequence[str] = (),
    document_fields: Sequence[str] = (),
    records: Records = "text",
    needs_endings: bool = False,
    dataset: Any = None,
) -> list[Row]:
    """The rows that each training source's first records make. If those have no image, there are none."""
    schema = replace(FieldSchema.of(token_fields, document_fields, records, needs_endings), has_media=True)
    sources = _opened_in_part(data) if dataset is None else open_given(dataset, data)[0]
    firsts = [(each.source, _first_records(each, data, records)) for each in sources]
    if not any(_has_visuals(first, source, data, schema) for source, first in firsts):
        return []
    tokenizer = load_tokenizer(model, data)
    encoder = Encoder(data, tokenizer, _ANY_TOKEN, load_processor(model, data, tokenizer), with_media=True)
    if encoder.expander:  # so that it keeps no copies
        encoder.expander.is_streamed = True
    rows: list[Row] = []
    for source, first in firsts:
        labeller = labeller_for(data, encoder, source.columns, schema)
        documents, counts, _ = labeller(Chunk([Piece(first, 0, Bookmark())], None))
        documents = replace(documents, schema=schema.typed(counts), media_of=encoder.media_of)
        rows += rows_of(documents, np.arange(len(documents)), data)
    return rows


def starts_with_media(source: OpenSource, data: DataConfig, schema: FieldSchema) -> bool:
    with suppress(DataError):  # it comes again when the source is prepared
        return _has_visuals(_first_records(source, data, schema.records), source.source, data, schema)
    return False


def _first_records(source: OpenSource, data: DataConfig, records: Records) -> list[Record]:
    hints = reading_hints(data, source.source.columns, records)
    pieces = (piece for part in range(source.parts) for piece in source.read(part, Bookmark(), hints))
    return list(itertools.islice((record for piece in pieces for record in piece.records), _RECORDS))


def _has_visuals(records: Sequence[Record], source: Source, data: DataConfig, schema: FieldSchema) -> bool:
    """It passes over broken records, which preparing them reports."""
    ignored = {name.strip().lower() for name in data.ignore_fields}
    for record in records:
        reading = Reading(ignored, set(), False, {name: None for name in schema.names if name != "label"})
        examples: list[Example | None] = []
        with suppress(DataError):
            if schema.records == "text":
                examples = [example_of(record, source.columns, reading, True)]
            else:
                examples = [each for each, _ in answers_of(record, source.columns, reading, True, schema.records)]
        if any(visuals_of(example) for example in examples if example):
            return True
    return False


def _opened_in_part(data: DataConfig) -> list[OpenSource]:
    """A data set on the Hub is streamed, unless only its cached copy is in reach."""
    revisions = resolve_hub_sources(data.model_copy(update={"eval": None}))
    sources: list[OpenSource] = []
    for place, source in enumerate(data.train):
        if revision := revisions.get(place):
            whole = source.model_copy(
                update={"split": source.split and source.split.partition("[")[0].partition("+")[0]}
            )
            sources.append(open_on_hub(whole, TRAIN_SPLITS, not revision.why_not_asked, revision))
        else:
            sources.append(open_source(source, TRAIN_SPLITS, is_streamed=True))
    return sources
