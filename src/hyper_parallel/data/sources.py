"""Finding what a source names: local files, a saved data set or one on the Hub."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.config import Source
from hyper_parallel.data.files import DATA_SUFFIXES, format_suffix, read_file
from hyper_parallel.data.formats import Record
from hyper_parallel.errors import DataError

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class FileSource:
    source: Source
    files: list[Path]

    def identity(self) -> list[Any]:
        return [_file_identity(file) for file in self.files]

    def records(self, passage_characters: int) -> Iterator[Record]:
        for file in self.files:
            yield from read_file(file, passage_characters)


@dataclass(frozen=True)
class DatasetSource:
    source: Source
    dataset: Any

    def identity(self) -> list[Any]:
        return [len(self.dataset), *(_file_identity(Path(file["filename"])) for file in self.dataset.cache_files)]

    def records(self, passage_characters: int) -> Iterator[Record]:
        for number, fields in enumerate(self.dataset.with_format(None), start=1):
            yield Record(fields, f"{self.source.path}, record {number}")


OpenSource = FileSource | DatasetSource


def open_source(source: Source, usual_splits: tuple[str, ...]) -> OpenSource:
    """Find the source's records. A data set with no `split` gives the first of `usual_splits` that it has."""
    path = Path(source.path)
    is_saved_dataset = (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    )
    if not path.exists() and _could_be_on_hub(source.path):
        return DatasetSource(source, _load_dataset(source, usual_splits, from_disk=False))
    for key in ("name", "revision"):
        if getattr(source, key) is not None:
            raise DataError(f"{source.path} is not a Hub data set, so it has no `{key}`. Remove that key.")
    if is_saved_dataset:
        return DatasetSource(source, _load_dataset(source, usual_splits, from_disk=True))
    if path.is_dir():
        return FileSource(source, _files_in_folder(path, source.split))
    if source.split not in (None, "train"):
        raise DataError(f"{source.path} names files, which have no split {source.split!r}. Remove `split`.")
    return FileSource(source, [path] if path.is_file() else _files_matching(source.path))


def _file_identity(file: Path) -> tuple[str, int, int, int]:
    status = file.stat()
    # Copying and unpacking can keep a file's mtime, but never its ctime.
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _could_be_on_hub(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None and format_suffix(Path(name)) not in DATA_SUFFIXES


def _files_matching(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207  # Path.glob refuses absolute patterns
    if files := sorted(match for match in matches if match.is_file()):
        return files
    raise DataError(f"There is no data file at {pattern}. Relative paths start from {Path.cwd()}.")


def _files_in_folder(folder: Path, split: str | None) -> list[Path]:
    words_by_file = {
        file: set(re.findall(r"[a-z]+", str(file.relative_to(folder)).lower()))
        for file in _visible_files(folder)
        if not _NOT_DATA.fullmatch(file.name)
    }
    splits = sorted(set().union(*words_by_file.values()) & {*TRAIN_SPLITS, *EVAL_SPLITS})
    if split is None and "train" in splits and len(splits) > 1:
        raise DataError(
            f"{folder} holds the splits {', '.join(splits)}. Choose one with {{path: {folder}, split: train}}, "
            f"or take every file with the glob '{folder}/**'."
        )
    if files := [file for file, words in words_by_file.items() if split is None or split.lower() in words]:
        return files
    raise DataError(f"{folder} holds no data files{f' with {split!r} in their path' if split else ''}.")


def _visible_files(folder: Path) -> Iterator[Path]:
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _visible_files(entry)
        elif entry.is_file():
            yield entry
        else:
            raise DataError(f"{entry} is a broken link, or not a regular file. Repair or remove it.")


def _load_dataset(source: Source, usual_splits: tuple[str, ...], *, from_disk: bool) -> Any:
    with _quiet_datasets() as datasets:
        try:
            if from_disk:
                loaded = datasets.load_from_disk(source.path)
            else:
                loaded = datasets.load_dataset(source.path, source.name, split=source.split, revision=source.revision)
        except Exception as error:  # the Hub client and each format's builder raise errors of their own
            what = "a saved data set" if from_disk else "no local file or folder, nor a Hub data set that loads"
            raise DataError(f"Cannot read {source.path}, which is {what}: {error}") from error

    if not isinstance(loaded, dict):
        if from_disk and source.split not in (None, loaded.split):
            raise DataError(f"{source.path} is a single data set, with no split {source.split!r}. Remove `split`.")
        return loaded
    for split in [source.split] if source.split else usual_splits:
        if split in loaded:
            return loaded[split]
    raise DataError(
        f"{source.path} has no split {source.split or usual_splits[0]!r}. "
        f"Choose from {', '.join(loaded)}, as in {{path: {source.path}, split: {next(iter(loaded))}}}."
    )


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
