import itertools
import json

import pytest

from hyper_parallel.config import DataConfig
from hyper_parallel.data import prepare_data, streaming
from hyper_parallel.data.batching import packing
from hyper_parallel.data.reading import arrow, chunks, json_text, tables
from tests.support.data import byte_tokenizer, marked, training_rows


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """Prepares a source, or a list of records. Packing is off unless it is asked for."""
    numbers = itertools.count()

    def prepare(records=None, *, kind="text", tokenizer=tokenizer, vocab_size=50_000, seed=0, workers=1, **settings):
        if records is not None:
            settings["train"] = tmp_path / f"records-{next(numbers)}.jsonl"
            settings["train"].write_text("".join(json.dumps(record) + "\n" for record in records))
        arguments = ("token_fields", "document_fields", "dataset", "needs_endings")
        given = {key: settings.pop(key) for key in arguments if key in settings} | {"records": kind}
        data = DataConfig(**{"packing": False, "cache_dir": tmp_path / ".cache", **settings})
        return prepare_data(data, tokenizer, vocab_size=vocab_size, seed=seed, workers=workers, **given)

    return prepare


@pytest.fixture
def texts(tokenizer):
    """The text of each row."""
    return lambda rows: [tokenizer.decode(row.input_ids.tolist()) for row in rows]


@pytest.fixture
def labels_of(prepare, tokenizer):
    """One record's text, with the labelled tokens in square brackets."""

    def labels_of(record, chat_template, **settings):
        tokenizer.chat_template = chat_template
        return marked(training_rows(prepare([record], **settings)), tokenizer)

    return labels_of


@pytest.fixture
def small_chunks(monkeypatch):
    """A few records fill a chunk."""
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 60)
    for module in (arrow, json_text, tables):
        monkeypatch.setattr(module, "PIECE_SIZE", 7)


@pytest.fixture
def small_windows(monkeypatch, small_chunks):
    monkeypatch.setattr(streaming, "_LEAST_WINDOW_TOKENS", 0)
    for module in (packing, streaming):
        monkeypatch.setattr(module, "WINDOW_ROWS", 8)
