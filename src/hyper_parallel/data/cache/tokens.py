"""A source's documents on disk, in the source's order. A build that was interrupted goes on where it stopped."""

import json
import logging
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from hyper_parallel.data.cache.folders import built_once, digest
from hyper_parallel.data.cache.image_files import changed_images
from hyper_parallel.data.cache.sealed import Mapped, damaged, read_summary, seal, write_summary
from hyper_parallel.data.documents import LABELS, TOKENS, Document, DocumentArrays, Labelled, MediaArrays
from hyper_parallel.data.reading.chunks import Chunk, Cursor, read_chunks
from hyper_parallel.data.reading.files import ReadingHints
from hyper_parallel.data.reading.sources import OpenSource
from hyper_parallel.data.schema import NO_FIELDS, FieldSchema
from hyper_parallel.data.workers import map_in_processes
from hyper_parallel.disk import flush
from hyper_parallel.errors import DataError

logger = logging.getLogger(__name__)

_FORMAT = 5  # Raise it with any change that gives other files for the same input.
_SECONDS_BETWEEN_SAVES = 10
_SUMMARY, _JOURNAL = "summary.json", "journal.jsonl"
_MEDIA_BYTES = "bytes of media"
_MOST_BUILDS = 4


class Labelling(Protocol):
    schema: FieldSchema
    hints: ReadingHints

    def __call__(self, chunk: Chunk) -> Labelled: ...

    def has_changed(self, item: Any) -> bool: ...


class Progress(NamedTuple):
    """All that a build has written, as JSON."""

    documents: int
    totals: list[int]
    counts: dict[str, int]
    checksums: list[int]
    """Of each file. They depend only on the documents, except that the last two of a run with images hold paths."""
    cursor: Cursor | None

    @classmethod
    def nothing(cls, schema: FieldSchema) -> "Progress":
        return cls(0, [0, 0, 0, 0], {}, [0] * (3 + bool(schema.names) + 3 * schema.has_media), Cursor())

    def file_sizes(self, schema: FieldSchema) -> dict[str, int]:
        media = {
            "media_checksums": 4 * self.documents,
            "media_ends": 8 * (self.documents + 1),
            "media": self.counts.get(_MEDIA_BYTES, 0),
        }
        return {
            "tokens": 4 * self.totals[TOKENS],
            "labels": 4 * self.totals[LABELS],
            "totals": 32 * (self.documents + 1),
            **({"fields": 8 * schema.size(self.documents, self.totals[TOKENS])} if schema.names else {}),
            **(media if schema.has_media else {}),
        }


@dataclass(frozen=True, eq=False)
class CachedDocuments(DocumentArrays):
    files: dict[str, Mapped]
    folder: Path
    stored: Mapping[str, Mapped] = field(default_factory=dict)
    """Token fields that were computed later."""

    def __getitem__(self, index: int) -> Document:
        self.files["totals"].check(4 * index, 4 * (index + 2))
        tokens = self.totals[index : index + 2, TOKENS].tolist()
        for file in (self.files["tokens"], *self.stored.values()):
            file.check(*tokens)
        self.files["labels"].check(*self.totals[index : index + 2, LABELS].tolist())
        if "fields" in self.files:
            self.files["fields"].check(*self._field_range(index))
        if self.media:
            self.files["media_ends"].check(index, index + 2)
            self.files["media"].check(*self.media.ends[index : index + 2].tolist())
        document = super().__getitem__(index)
        stored = {name: file.array[slice(*tokens)] for name, file in self.stored.items()}
        return document._replace(fields={**document.fields, **stored}) if stored else document


class CachedTokens(NamedTuple):
    folder: Path
    documents: CachedDocuments
    counts: Counter[str]
    checksum: str


def cached_tokens(root: Path, recipe: Any, source: OpenSource, labeller: Labelling, workers: int) -> CachedTokens:
    """`recipe` is everything besides the source that decides its documents."""
    recipe = [_FORMAT, recipe, source.source.columns]
    # One for each part, which covers those before it too: mending a late file does not undo the work on early ones.
    versions = list(
        accumulate(source.identities(), lambda before, part: digest([before, part]), initial=digest(recipe))
    )
    place = [source.source.model_dump(exclude={"weight"}), str(Path(source.source.path).absolute())]
    draft = root / f"{digest([recipe, place])}.partial"
    name = versions[-1]
    for _ in range(_MOST_BUILDS):
        folder = built_once(root / name, draft, lambda into: _build(into, source, versions[1:], labeller, workers))
        tokens = open_tokens(folder, labeller.schema)
        # Only an entry knows its images' files. Another run may be reading it, so a newer one goes beside it.
        files = tokens.documents.files
        changed = changed_images(files["media"], files["media_ends"], labeller.has_changed) if "media" in files else {}
        if not changed:
            return tokens
        name = digest([name, changed])
    raise DataError(
        f"Images of {source.source.path} keep changing, such as {min(changed)}. Wait until they are written."
    )


def open_tokens(folder: Path, schema: FieldSchema = NO_FIELDS) -> CachedTokens:
    done = Progress(**read_summary(folder / _SUMMARY))
    tokens = Mapped(folder / "tokens", np.int32, done.totals[TOKENS])
    labels = Mapped(folder / "labels", np.int32, done.totals[LABELS])
    totals = Mapped(folder / "totals", np.int64, 4 * (done.documents + 1))
    totals.check(4 * done.documents, len(totals.array))
    files = {"tokens": tokens, "labels": labels, "totals": totals}
    documents = CachedDocuments(tokens.array, labels.array, totals.array.reshape(-1, 4), files, folder)
    if schema.names:
        files["fields"] = Mapped(folder / "fields", np.int64, schema.size(done.documents, done.totals[TOKENS]))
        documents = replace(documents, fields=files["fields"].array, schema=schema)
    checksums = done.checksums
    if schema.has_media:
        files["media"] = Mapped(folder / "media", np.uint8, done.counts.get(_MEDIA_BYTES, 0))
        files["media_ends"] = Mapped(folder / "media_ends", np.int64, done.documents + 1)
        of_pixels = Mapped(folder / "media_checksums", np.uint32, done.documents).array
        documents = replace(documents, media=MediaArrays(files["media"].array, files["media_ends"].array, of_pixels))
        checksums = checksums[:-2]
    return CachedTokens(folder, documents, Counter(done.counts), f"{zlib.crc32(repr(checksums).encode()):08x}")


def _build(folder: Path, source: OpenSource, versions: list[str], labeller: Labelling, workers: int) -> None:
    name, schema = source.source.path, labeller.schema
    journal, nothing = _Journal(folder, versions, schema), Progress.nothing(schema)
    done = journal.last_usable()
    if done != nothing:
        logger.info(f"Going on with {name}, of which {done.totals[TOKENS]:,} tokens are in the cache already.")
    with ExitStack() as stack:
        files = [stack.enter_context((folder / file).open("ab")) for file in done.file_sizes(schema)]
        for file, size in zip(files, done.file_sizes(schema).values(), strict=True):
            file.truncate(size)
        chunks = read_chunks(source, labeller.hints, done.cursor or Cursor())
        saved = time.monotonic()
        try:
            for labelled in stack.enter_context(closing(map_in_processes(labeller, chunks, workers))):
                done = _append(files, labelled, done)
                if time.monotonic() - saved >= _SECONDS_BETWEEN_SAVES and done.cursor:
                    flush(files)
                    journal.add(done)
                    saved = time.monotonic()
                    part = f", in part {done.cursor.part + 1:,} of {source.parts:,}" if source.parts > 1 else ""
                    logger.info(f"Tokenizing {name}: {done.totals[TOKENS]:,} tokens so far{part}.")
        finally:
            flush(files)
            journal.add(done)
    for (file_name, unwritten), checksum in zip(nothing.file_sizes(schema).items(), done.checksums, strict=True):
        if seal(folder / file_name, unwritten) != checksum:  # while an interrupted build lay there
            raise damaged(folder / file_name)
    write_summary(folder / _SUMMARY, done._asdict())


def _append(files: list[Any], labelled: Labelled, done: Progress) -> Progress:
    documents = labelled.documents
    totals = documents.totals + done.totals
    arrays: list[Any] = [documents.tokens, documents.labels, totals[1:].reshape(-1)]
    arrays += [documents.fields] if documents.schema.names else []
    counts = Counter(done.counts) + labelled.counts
    if media := documents.media:
        arrays += [media.checksums, media.ends[1:] + counts[_MEDIA_BYTES], media.text]
        counts[_MEDIA_BYTES] += len(media.text)
    for file, array in zip(files, arrays, strict=True):
        file.write(array.data)
    return Progress(
        done.documents + len(documents),
        totals[-1].tolist(),
        counts,
        [zlib.crc32(array.data, before) for array, before in zip(arrays, done.checksums, strict=True)],
        labelled.end,
    )


class _Journal:
    """The points that a build can go on from, each with the version of the parts that it had read by then."""

    def __init__(self, folder: Path, versions: list[str], schema: FieldSchema) -> None:
        self.path, self._versions, self._schema = folder / _JOURNAL, versions, schema

    def add(self, done: Progress) -> None:
        if done.cursor is not None:
            with self.path.open("a") as file:
                file.write(json.dumps([self._versions[done.cursor.part], done]) + "\n")

    def last_usable(self) -> Progress:
        """Later points are forgotten, since what they describe is about to be overwritten."""
        usable, size = Progress.nothing(self._schema), 0
        with self.path.open("a+b") as file:
            file.seek(0)
            with suppress(ValueError, OSError):  # a line that was cut short, or a file that was deleted
                for line in file:
                    version, (*written, cursor) = json.loads(line)
                    done = Progress._make([*written, Cursor(*cursor)])
                    if not line.endswith(b"\n") or [version] != self._versions[cursor[0] :][:1] or not self._has(done):
                        break
                    usable, size = done, size + len(line)
            file.truncate(size)
            flush([file])
        return usable

    def _has(self, done: Progress) -> bool:
        sizes = done.file_sizes(self._schema)
        return all((self.path.parent / file).stat().st_size >= size for file, size in sizes.items())
