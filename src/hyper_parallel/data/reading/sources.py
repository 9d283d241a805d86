"""Finding what a source names: local files, a saved data set or one on the Hub."""

import filecmp
import glob
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol, Self

from hyper_parallel.config import DataConfig, Source
from hyper_parallel.data.reading.data_sets import Revision, open_on_hub, open_saved, resolve_revision
from hyper_parallel.data.reading.files import DATA_SUFFIXES, ReadingHints, file_identity, format_suffix, read_file
from hyper_parallel.data.reading.records import Bookmark, Piece
from hyper_parallel.errors import DataError
from hyper_parallel.models.building.hub import HUB_NAME

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success|thumbs\.db|desktop\.ini", re.I)
_BACKUP = re.compile(
    r"~\$.*|.*~|#.*#|.*:Zone\.Identifier|.*\.(bak\d*|backup|old|orig|save|swp|te?mp|lock|xlk|crdownload)", re.I
)
# What sets a copy's name apart from that of the file beside it. `a (2).csv` may be the second of a series.
_MARK_OF_A_COPY = re.compile(
    r"( - |[ ._-])(copy|bak|backup|old|orig)[ (\d)]*(?=\.)|^copy of |\.(gz|zstd?|bz2|xz|part)$", re.I
)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 1 << 16


class OpenSource(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def parts(self) -> int:
        """Its files or shards."""

    @property
    def local_files(self) -> list[Path]:
        """Those that could change with nothing to show for it in `outline`."""

    def identities(self) -> list[Any]:
        """For each part, JSON that changes whenever the part may have."""

    def outline(self) -> str:
        """What can be said of the content without reading it all. It survives a copy."""

    def read(self, part: int, start: Bookmark, hints: ReadingHints) -> Iterator[Piece]: ...


@dataclass(frozen=True)
class LocalFiles:
    source: Source
    files: list[Path]
    left_out: Sequence[Path] = ()
    named_as_copies: Sequence[Path] = ()
    """Those of `files` that differ from the file that they are named after."""

    @classmethod
    def without_backups(cls, source: Source, found: list[Path]) -> Self:
        """Unless the user has named nothing else."""
        present = set(found)
        originals = {file: file.parent / _MARK_OF_A_COPY.sub("", file.name, count=1) for file in found}
        copies = [file for file, original in originals.items() if original != file and original in present]
        backups = {file for file in found if _BACKUP.fullmatch(file.name)}
        backups |= {file for file in copies if filecmp.cmp(file, originals[file], shallow=False)}
        files, copies = ([file for file in each if file not in backups] for each in (found, copies))
        return cls(source, files, sorted(backups), copies) if files else cls(source, found)

    @property
    def local_files(self) -> list[Path]:
        return self.files

    @property
    def parts(self) -> int:
        return len(self.files)

    def identities(self) -> list[Any]:
        return [file_identity(file) for file in self.files]

    def outline(self) -> str:
        sizes = [file.stat().st_size for file in self.files]
        checksum = zlib.crc32(repr(sizes).encode())
        for file in self.files[:: 1 + self.parts // _SAMPLED_FILES]:
            try:
                with file.open("rb") as stream:
                    checksum = zlib.crc32(stream.read(_SAMPLED_BYTES), checksum)
            except OSError as error:
                raise DataError(f"Cannot read {file}: {error.strerror}.") from error
        return f"{sum(sizes):,} bytes in {self.parts:,} file(s), checksum {checksum:08x}"

    def read(self, part: int, start: Bookmark, hints: ReadingHints) -> Iterator[Piece]:
        return read_file(self.files[part], start, hints)


def sources_of(data: DataConfig) -> list[tuple[Source, tuple[str, ...]]]:
    """Those to train on and then those to evaluate on, each with its usual splits."""
    evaluation = data.eval if isinstance(data.eval, tuple) else ()
    return [(each, TRAIN_SPLITS) for each in data.train] + [(each, EVAL_SPLITS) for each in evaluation]


def resolve_hub_sources(data: DataConfig) -> dict[int, Revision]:
    """By their places in `sources_of`. Sources from one data set get one commit."""
    resolve, sources = cache(resolve_revision), enumerate(sources_of(data))
    return {place: resolve(each.path, each.revision) for place, (each, _) in sources if _is_on_hub(each.path)}


def open_hub_sources(data: DataConfig, revisions: Mapping[int, Revision]) -> dict[int, OpenSource]:
    sources = sources_of(data)
    return {place: open_on_hub(*sources[place], data.streaming, revision) for place, revision in revisions.items()}


def open_source(source: Source, usual_splits: tuple[str, ...], is_streamed: bool) -> OpenSource:
    """Find the source's records. A data set with no `split` gives the first of `usual_splits` that it has."""
    try:
        return _open(source, usual_splits, is_streamed)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or source.path}: {error.strerror}.") from error


def _open(source: Source, usual_splits: tuple[str, ...], is_streamed: bool) -> OpenSource:
    path = Path(source.path)
    if _is_on_hub(source.path):
        return open_on_hub(source, usual_splits, is_streamed, resolve_revision(source.path, source.revision))
    if source.name is not None and source.revision is None and (path / "README.md").is_file():
        return open_on_hub(source, usual_splits, is_streamed, Revision(None))  # a copy, whose README lists its subsets
    for key in ("name", "revision"):
        if getattr(source, key) is not None:
            raise DataError(f"{source.path} is not a Hub data set, so it has no `{key}`. Remove that key.")
    if (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    ):
        return open_saved(source, usual_splits)
    if path.is_dir():
        return LocalFiles.without_backups(source, _files_in_folder(path, source.split))
    if source.split not in (None, "train"):
        raise DataError(f"{source.path} names files, which have no split {source.split!r}. Remove `split`.")
    return LocalFiles.without_backups(source, [path] if path.is_file() else _files_matching(source.path))


def _is_on_hub(name: str) -> bool:
    is_name = HUB_NAME.fullmatch(name) is not None and format_suffix(Path(name)) not in DATA_SUFFIXES
    return is_name and not os.path.exists(name)  # noqa: PTH110  # Path.exists raises for a folder that is closed to us


def _files_matching(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207  # Path.glob refuses absolute patterns
    if files := sorted(match for match in matches if match.is_file()):
        return files
    advice = " Several files go in square brackets." * ("," in pattern) + " Write / for \\." * ("\\" in pattern)
    raise DataError(f"There is no data file at {pattern}. Relative paths start from {Path.cwd()}.{advice}")


def _files_in_folder(folder: Path, split: str | None) -> list[Path]:
    words_by_file = {
        file: _words(str(file.relative_to(folder)))
        for file in _visible_files(folder)
        if not _NOT_DATA.fullmatch(file.name) and file.suffix.lower() not in _IMAGE_SUFFIXES
    }
    splits = sorted(set().union(*words_by_file.values()) & {*TRAIN_SPLITS, *EVAL_SPLITS})
    if split is None and "train" in splits and len(splits) > 1:
        raise DataError(
            f"{folder} holds the splits {', '.join(splits)}. Choose one with {{path: {folder}, split: train}}, "
            f"or take every file with the glob '{folder}/**'."
        )
    if files := [file for file, words in words_by_file.items() if split is None or _names(words, split)]:
        return files
    raise DataError(f"{folder} holds no data files{f' with {split!r} in their path' if split else ''}.")


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|[0-9]+", text.lower())


def _names(words: list[str], split: str) -> bool:
    """Whether the words of a split such as `train_sft` stand side by side among them. A slice is no name."""
    is_name = re.fullmatch(r"\w[\w.-]*", split) and _words(split)
    return bool(is_name) and f" {' '.join(_words(split))} " in f" {' '.join(words)} "


def _visible_files(folder: Path) -> Iterator[Path]:
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))):
        if entry.is_dir():
            yield from _visible_files(entry)
        elif entry.is_file():
            yield entry
        else:
            raise DataError(f"{entry} is a broken link, or not a regular file. Repair or remove it.")
