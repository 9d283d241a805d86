"""From the `data` section to rows in the token cache."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.config import DataConfig
from hyper_parallel.data.builder import RowBuilder
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.encoder import Encoder
from hyper_parallel.data.formats import Record
from hyper_parallel.data.order import Permutation, RowOrder
from hyper_parallel.data.rows import Rows, RowWriter
from hyper_parallel.data.sources import EVAL_SPLITS, TRAIN_SPLITS, OpenSource, open_source
from hyper_parallel.data.steps import CachedSteps, Position, Steps
from hyper_parallel.data.tokenizer import Tokenizer, tokenizer_identity
from hyper_parallel.errors import ConfigError, DataError

_CACHE_VERSION = 1  # Raise it with any change that gives other rows for the same input.
_PASSAGE_CHARACTERS_PER_TOKEN = 32  # A text file's passages are then about eight rows long.


@dataclass(frozen=True)
class PreparedData:
    train: Rows
    eval: Rows | None
    notes: list[str]
    """Counts of the records that were cut or dropped, for the user to see."""
    fingerprint: str
    """Changes with the sources, the tokenizer and the settings."""
    order: RowOrder
    end_token_ids: list[int]

    @property
    def evaluation(self) -> dict[str, Rows]:
        return {} if self.eval is None else {"eval": self.eval}

    @property
    def description(self) -> dict[str, Any]:
        return {"data.train rows": len(self.train), "data.train tokens": self.train.tokens}

    @property
    def longest_row(self) -> int:
        return max(rows.longest for rows in (self.train, *self.evaluation.values()))

    @property
    def summary(self) -> str:
        return f"{self.train.tokens:,} tokens in {len(self.train):,} rows, {self.train.labelled_tokens:,} labelled."

    def steps(
        self, global_batch: int, data_rank: int = 0, data_ranks: int = 1, position: Position | None = None
    ) -> Steps:
        return CachedSteps([self.train], self.order, global_batch, slice(data_rank, None, data_ranks), position)


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}: {before.get(key)}, then {now.get(key)}" for key in {**before, **now} if before.get(key) != now.get(key)
    ]


def prepare_data(data: DataConfig, tokenizer: Tokenizer | None, *, vocab_size: int, seed: int) -> PreparedData:
    """Open the rows that `data` describes, building them first if no other process has. It needs no process group."""
    if not data.train:
        raise ConfigError("data.train is required. Set it to a file, a folder, a glob or a Hub data set.")
    train = [open_source(source, TRAIN_SPLITS) for source in data.train]
    evaluation = [open_source(source, EVAL_SPLITS) for source in data.eval] if isinstance(data.eval, tuple) else []
    recipe = {
        "version": _CACHE_VERSION,
        "settings": data.model_dump(exclude={"cache_dir", "shuffle", "chat_template"}),
        "sources": [source.identity() for source in train + evaluation],
        "tokenizer": None if tokenizer is None else tokenizer_identity(tokenizer),
        "vocab_size": vocab_size,
        "seed": seed if isinstance(data.eval, float) else None,
    }
    encoder = Encoder(data, tokenizer, vocab_size)
    folder = cached_folder(data.cache_dir, recipe, lambda into: _build(into, data, train, evaluation, encoder, seed))
    return PreparedData(
        train=Rows(folder / "train"),
        eval=None if data.eval is None else Rows(folder / "eval"),
        notes=json.loads((folder / "notes.json").read_text()),
        fingerprint=folder.name,
        order=RowOrder(len(Rows(folder / "train")), data.shuffle, seed),
        end_token_ids=[],
    )


def _build(
    folder: Path,
    data: DataConfig,
    train: Sequence[OpenSource],
    evaluation: Sequence[OpenSource],
    encoder: Encoder,
    seed: int,
) -> None:
    is_held_out = _hold_out(train, data, seed)
    with ExitStack() as open_files:
        builders = {
            name: RowBuilder(f"data.{name}", data, encoder, RowWriter(folder / name, open_files))
            for name in (["train"] if data.eval is None else ["train", "eval"])
        }
        for index, (record, columns) in enumerate(_records(train, data)):
            builders["eval" if is_held_out(index) else "train"].add(record, columns)
        for record, columns in _records(evaluation, data):
            builders["eval"].add(record, columns)
        notes = [note for builder in builders.values() for note in builder.finish()]
    (folder / "notes.json").write_text(json.dumps(notes))


def _records(sources: Sequence[OpenSource], data: DataConfig) -> Iterator[tuple[Record, Mapping[Any, str]]]:
    for opened in sources:
        is_empty = True
        for record in opened.records(_PASSAGE_CHARACTERS_PER_TOKEN * data.seq_len):
            is_empty = False
            yield record, opened.source.columns
        if is_empty:
            raise DataError(f"{opened.source.path} holds no records.")


def _hold_out(train: Sequence[OpenSource], data: DataConfig, seed: int) -> Callable[[int], bool]:
    """Tells, by its index, whether a training record goes to evaluation instead."""
    if not isinstance(data.eval, float):
        return lambda index: False
    records = sum(1 for _ in _records(train, data))
    if records < 2:
        raise DataError(
            f"data.eval={data.eval} holds out whole records, but data.train has only one (a short text file is one "
            "record). Add records, or set data.eval to a source of its own."
        )
    held_out = min(max(round(records * data.eval), 1), records - 1)
    place_of = Permutation(records, key=f"seed {seed} held out")
    return lambda index: index < records and place_of(index) < held_out
