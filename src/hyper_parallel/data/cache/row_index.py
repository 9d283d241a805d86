"""Which documents make each row. It is quick to build, so other packing or another held-out share tokenizes nothing."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hyper_parallel.config import DataConfig
from hyper_parallel.data.batching.order import Permutation
from hyper_parallel.data.batching.packing import rows_of, windows
from hyper_parallel.data.batching.rows import Rows
from hyper_parallel.data.cache.folders import built_once, digest
from hyper_parallel.data.cache.sealed import Mapped, read_summary, seal, write_summary
from hyper_parallel.data.cache.tokens import CachedTokens
from hyper_parallel.data.documents import RECORDS, DocumentArrays
from hyper_parallel.data.workers import map_in_processes
from hyper_parallel.disk import flush

_SETS = ("kept", "held_out")
_SUMMARY = "summary.json"
_DOCUMENTS_PER_WORKER = 100_000


@dataclass(frozen=True, eq=False)
class _CachedRows(Rows):
    members_file: Mapped
    ends_file: Mapped

    def _members_of(self, index: int) -> NDArray[np.int64]:
        index = range(len(self))[index]
        self.ends_file.check(max(0, index - 1), index + 1)
        members, end = super()._members_of(index), int(self.ends[index])
        self.members_file.check(end - len(members), end)
        return members


def cached_rows(tokens: CachedTokens, data: DataConfig, share: float, seed: int, workers: int) -> tuple[Rows, Rows]:
    """The rows of the records that are kept, and of the `share` that is held out: if it can be, at least one each."""
    documents, records = tokens.documents, tokens.documents.records
    held_out = min(max(round(records * share), 1), records - 1) if share else 0
    place_of = Permutation(records, f"seed {seed} held out")

    def pack_window(window: range) -> list[Rows]:
        chosen = np.arange(window.start, window.stop)
        is_held_out = np.zeros(len(chosen), dtype=bool)
        if held_out:
            is_held_out[:] = [
                place_of(count - 1) < held_out for count in documents.totals[chosen + 1, RECORDS].tolist()
            ]
        both = (rows_of(documents, chosen[mask], data) for mask in (~is_held_out, is_held_out))
        return [replace(rows, documents=DocumentArrays.of([])) for rows in both]  # or they would travel with the rows

    def build(into: Path) -> None:
        documents.files["totals"].check(0, documents.totals.size)
        processes = min(workers, 1 + len(documents) // _DOCUMENTS_PER_WORKER)
        with closing(map_in_processes(pack_window, windows(documents, data.seq_len), processes)) as packed:
            write_rows(into, packed)

    folder = tokens.folder / f"rows-{digest([data.packing, held_out, seed if held_out else None])}"
    return open_rows(built_once(folder, folder.with_suffix(".partial"), build), documents)


def write_rows(folder: Path, packed_windows: Iterable[list[Rows]]) -> None:
    summary = {name: {"members": 0, "rows": 0, "tokens": 0, "labelled_tokens": 0, "longest": 0} for name in _SETS}
    with ExitStack() as stack:
        files = {
            (name, column): stack.enter_context((folder / f"{name}.{column}").open("wb"))
            for name in _SETS
            for column in ("members", "ends")
        }
        for window in packed_windows:
            for (name, sums), rows in zip(summary.items(), window, strict=True):
                files[name, "members"].write(rows.members.data)
                files[name, "ends"].write((rows.ends + sums["members"]).data)
                sums["members"] += len(rows.members)
                sums["rows"] += len(rows)
                sums["tokens"] += rows.tokens
                sums["labelled_tokens"] += rows.labelled_tokens
                sums["longest"] = max(sums["longest"], rows.longest)
        flush(files.values())
    for file in files.values():
        seal(Path(file.name))
    write_summary(folder / _SUMMARY, summary)


def open_rows(folder: Path, documents: DocumentArrays) -> tuple[Rows, Rows]:
    sets = []
    for name, sums in read_summary(folder / _SUMMARY).items():
        members = Mapped(folder / f"{name}.members", np.int64, sums.pop("members"))
        ends = Mapped(folder / f"{name}.ends", np.int64, sums.pop("rows"))
        sets.append(_CachedRows(documents, members.array, ends.array, **sums, members_file=members, ends_file=ends))
    return sets[0], sets[1]
