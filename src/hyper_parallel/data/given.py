"""A `datasets` Dataset that a program gives in place of `data.train`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow
import xxhash

from hyper_parallel.config import DataConfig, Source
from hyper_parallel.data.reading.arrow import read_tables
from hyper_parallel.data.reading.files import ReadingHints
from hyper_parallel.data.reading.records import Bookmark, Origin, Piece
from hyper_parallel.data.reading.sources import EVAL_SPLITS, OpenSource, sources_of
from hyper_parallel.errors import ConfigError, DataError

_RECORDS_AT_ONCE = 128


class GivenDataset:
    """It is known by its content, since its fingerprint may be random, or stay the same when the content changes."""

    parts = 1

    def __init__(self, dataset: Any, source: Source) -> None:
        import datasets  # it takes a second to import, and local files do without it

        if not isinstance(dataset, datasets.Dataset):
            remedy = (
                "Use Dataset.from_generator, or name its files in data.train with data.streaming=true."
                if isinstance(dataset, datasets.IterableDataset)
                else "Use Dataset.from_list or Dataset.from_pandas, or name files in data.train."
            )
            raise DataError(f"The data should be a datasets.Dataset, but is of type {type(dataset).__name__}. {remedy}")
        shown = dataset.format
        if shown["type"] == "custom":
            raise DataError(
                "The Dataset has a transform, which may give other records each time, so it cannot be cached or "
                "resumed. Apply it with map() in place of with_transform() or set_transform()."
            )
        self.table = dataset.with_format("arrow", None if shown["output_all_columns"] else shown["columns"])
        try:
            self._outline = self._measure()
        except pyarrow.ArrowException as error:
            raise DataError(f"Cannot read the Dataset: {error}. Cast or remove the column of that type.") from error
        # As its revision, the content keeps unfinished caches of different Datasets apart.
        self.source = source.model_copy(update={"revision": self._outline})
        self.address = self._outline.split()[-1]
        self.local_files: list[Path] = []

    def identities(self) -> list[Any]:
        return [self._outline]

    def outline(self) -> str:
        return self._outline

    def read(self, part: int, start: Bookmark, hints: ReadingHints) -> Iterator[Piece]:
        origin = Origin("dataset", self.address, 0)
        return read_tables(self._tables(start.offset), self.source.path, start.offset, start, origin=origin)

    def _tables(self, start: int) -> Iterator[Any]:
        for first in range(start, len(self.table), _RECORDS_AT_ONCE):
            table = self.table[first : first + _RECORDS_AT_ONCE]
            # A compact copy has the same bytes, however the records were stored.
            yield table.take(list(range(table.num_rows))).combine_chunks().replace_schema_metadata()

    def _measure(self) -> str:
        checksum = xxhash.xxh3_128()
        for table in self._tables(0):
            with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table)
            checksum.update(sink.getvalue())
        return f"{len(self.table):,} records, checksum {checksum.hexdigest()}"


def open_given(dataset: Any, data: DataConfig) -> tuple[list[OpenSource], list[OpenSource], list[str]]:
    """What to train on, what to evaluate on, and notes for the user."""
    if data.train:
        raise ConfigError(f"A Dataset was given, but data.train is set too, to {data.train[0].path}. Remove one.")
    import datasets

    if not isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        return [GivenDataset(dataset, Source(path="dataset"))], [], []
    if "train" not in dataset:
        raise DataError(f"The DatasetDict has no split 'train', only {', '.join(dataset)}. Give one of its Datasets.")
    usual = [Source(path=split) for split in EVAL_SPLITS if split in dataset]
    evaluated = usual[:1] if data.eval is None else _named_splits(data, dataset)
    unused = [split for split in dataset if split not in ("train", *(each.path for each in evaluated))]
    notes = [f"These splits of the DatasetDict are not used: {', '.join(unused)}."] if unused else []
    train = GivenDataset(dataset["train"], Source(path="train"))
    return [train], [GivenDataset(dataset[each.path], each) for each in evaluated], notes


def without_splits(data: DataConfig, dataset: Any) -> DataConfig:
    """With only those sources that are looked for on disk or on the Hub."""
    if not (splits := _named_splits(data, dataset)):
        return data
    return data.model_copy(update={"eval": tuple(each for each, _ in sources_of(data) if each not in splits)})


def _named_splits(data: DataConfig, dataset: Any) -> list[Source]:
    if data.train or not isinstance(dataset, Mapping):
        return []
    bare = [each for each, _ in sources_of(data) if not (each.name or each.split or each.revision)]
    return [each for each in bare if each.path in dataset]
