"""Sources that the `datasets` library reads: those on the Hub, and those that it saved."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.config import Source
from hyper_parallel.data.reading.arrow import read_tables, records_in_a_piece
from hyper_parallel.data.reading.files import ReadingHints, file_identity
from hyper_parallel.data.reading.records import Piece, Place
from hyper_parallel.errors import DataError

_STREAMED_RECORDS = 128
_NOT_ON_HUB = "no local file or folder, nor a Hub data set that loads"


@dataclass(frozen=True)
class StoredDataset:
    """It is on this host, and can be entered at any record."""

    source: Source
    dataset: Any
    parts = 1

    def identities(self) -> list[Any]:
        files = [file_identity(Path(file["filename"])) for file in self.dataset.cache_files]
        return [[len(self.dataset), self.source.split, *files]]

    def outline(self) -> str:
        return f"{len(self.dataset):,} records of {self.dataset.data.nbytes:,} bytes"

    def read(self, part: int, start: Place, hints: ReadingHints) -> Iterator[Piece]:
        table, size = self.dataset.with_format("arrow"), records_in_a_piece(len(self.dataset), self.dataset.data.nbytes)
        slices = (table[first : first + size] for first in range(start.offset, len(table), size))
        return read_tables(slices, self.source.path, start.offset, start)


@dataclass(frozen=True)
class StreamedDataset:
    """It is fetched as it is read, and can be entered at any shard."""

    source: Source
    dataset: Any
    files: list[str]

    @property
    def parts(self) -> int:
        return self.dataset.n_shards

    def identities(self) -> list[Any]:
        # A Hub file's address names its commit.
        files = [file_identity(Path(file)) if Path(file).is_file() else file for file in self.files]
        return [_digest([self.source.name, *files])] * self.parts

    def outline(self) -> str:
        commit = re.search("@([0-9a-f]{40})/", "".join(self.files[:1]))
        names = _digest([self.source.name, *(Path(file).name for file in self.files)])
        return f"{self.parts:,} shards ({names[:8]})" + (f" at revision {commit[1]}" if commit else "")

    def read(self, part: int, start: Place, hints: ReadingHints) -> Iterator[Piece]:
        with _blaming(f"shard {part + 1} of {self.source.path}"):
            tables = self.dataset.shard(self.parts, part).with_format("arrow").iter(_STREAMED_RECORDS)
            yield from read_tables(tables, f"{self.source.path}, shard {part + 1}", 0, start)


def open_saved(source: Source, usual_splits: tuple[str, ...]) -> StoredDataset:
    with _quiet_datasets() as datasets, _blaming(f"{source.path}, which is a saved data set"):
        loaded = datasets.load_from_disk(source.path, keep_in_memory=False)
    if isinstance(loaded, Mapping):
        return StoredDataset(source, loaded[_split_of(source, loaded, usual_splits)])
    if source.split not in (None, loaded.split):
        raise DataError(f"{source.path} is a single data set, with no split {source.split!r}. Remove `split`.")
    return StoredDataset(source, loaded)


def open_on_hub(source: Source, usual_splits: tuple[str, ...], is_streamed: bool) -> StoredDataset | StreamedDataset:
    """`source.path` may also be a local copy of a Hub data set."""
    what = source.path if Path(source.path).exists() else f"{source.path}, which is {_NOT_ON_HUB}"
    with _quiet_datasets() as datasets, _blaming(what):
        if is_streamed:
            builder = datasets.load_dataset_builder(source.path, source.name, revision=source.revision)
            splits = builder.as_streaming_dataset()
            split = _split_of(source, splits, usual_splits)
            return StreamedDataset(source, splits[split], list(builder.config.data_files[split]))
        loaded = datasets.load_dataset(
            source.path, source.name, split=source.split, revision=source.revision, keep_in_memory=False
        )
    return StoredDataset(source, loaded if source.split else loaded[_split_of(source, loaded, usual_splits)])


def _split_of(source: Source, splits: Mapping[str, Any], usual_splits: tuple[str, ...]) -> str:
    for split in [source.split] if source.split else usual_splits:
        if split in splits:
            return split
    raise DataError(
        f"{source.path} has no split {source.split or usual_splits[0]!r}. "
        f"Choose from {', '.join(splits)}, as in {{path: {source.path}, split: {next(iter(splits))}}}."
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the Hub client and each format's builder raise errors of their own
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise DataError(f"Cannot read {what}: {error}{cause}") from error


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    import datasets  # it takes a second to import, and local files do without it

    had_progress_bars = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        if had_progress_bars:
            datasets.enable_progress_bars()
