"""A token field that the ranks compute once and keep beside the tokens, such as a reference's log-probabilities.

Its values are in the order of the cache's documents, so they hold for any packing, held-out share, order and layout.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from hyper_parallel.core.communication.agreement import broadcast_json, gather_json, on_all_ranks
from hyper_parallel.core.communication.collectives import all_ranks, reduce_over
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.data.batching.dealing import dealt
from hyper_parallel.data.batching.rows import Row, Rows
from hyper_parallel.data.cache.folders import digest, publish_first, writing_in
from hyper_parallel.data.cache.sealed import Mapped, read_summary, seal, write_summary
from hyper_parallel.data.cache.tokens import CachedDocuments
from hyper_parallel.data.prepare import PreparedData
from hyper_parallel.disk import publish, sync
from hyper_parallel.errors import DataError

Compute = Callable[[list[Row]], Sequence[Any]]

_VALUES, _CHECKSUM = "values", "checksum.json"


def stored_field(data: PreparedData, name: str, key: Any) -> PreparedData | None:
    """Call on every rank. The data with the field in its rows, if all hosts have the same values for all sources."""
    if not all(_is_stored(folder) for folder in _rows_by_folder(data, name, key)):
        return None

    def with_field(rows: Rows) -> Rows:
        documents = cast(CachedDocuments, rows.documents)
        values = Mapped(_folder(rows, name, key) / _VALUES, np.float32, len(documents.tokens))
        return replace(rows, documents=replace(documents, stored={**documents.stored, name: values}))

    return outside_timeout(lambda: data.with_rows(with_field))


def store_field(
    data: PreparedData, name: str, key: Any, compute: Compute, *, data_rank: int, data_ranks: int, rows_at_once: int
) -> PreparedData:
    """Call on every rank. Like `stored_field`, after computing it for the sources that lack it.

    Args:
        key: JSON of all that decides the values besides the tokens.
        compute: From up to `rows_at_once` of this data rank's rows, perhaps none, to the values of each, which may
            have padding at their end. All ranks call it equally often.
    """
    at_once = rows_at_once * data_ranks
    for folder, sets in _rows_by_folder(data, name, key).items():
        if _is_stored(folder):
            continue
        with closing(_FieldDraft(folder)) as draft:
            draft.on_disk(draft.start, len(sets[0].documents.tokens))
            for rows in sets:
                for start in range(0, len(rows), at_once):
                    numbers = range(len(rows))[start : start + at_once]
                    values = _computed(rows, numbers, slice(data_rank, None, data_ranks), compute)
                    if not np.isfinite(values).all():
                        raise DataError(
                            f"Some {name} of rows {start + 1:,} to {numbers.stop:,} are not finite, so none were "
                            "stored. Check the weights of the model that gives them, or set train.precision=fp32."
                        )
                    draft.on_disk(draft.write, rows, numbers, values)
            draft.on_disk(draft.finish)
    if (result := stored_field(data, name, key)) is None:
        raise DataError(f"Another run stored other {name} in the cache of some hosts meanwhile. Start this one again.")
    return result


def _folder(rows: Rows, name: str, key: Any) -> Path:
    return cast(CachedDocuments, rows.documents).folder / f"field-{digest([name, key])}"


def _rows_by_folder(data: PreparedData, name: str, key: Any) -> dict[Path, list[Rows]]:
    if data.order is None:
        raise ValueError(f"A stream has no token cache to keep {name} in.")
    found = defaultdict(list)
    for rows in (*data.training.values(), *data.evaluation.values()):
        found[_folder(rows, name, key)].append(rows)
    return found


def _is_stored(folder: Path) -> bool:
    """Ranks that share a row must have the same bits, and hosts may have computed theirs in different runs."""
    own = outside_timeout(lambda: read_summary(folder / _CHECKSUM) if folder.exists() else None)
    return set(gather_json(own, dist.group.WORLD)) == {own} - {None}


def _computed(rows: Rows, numbers: range, own: slice, compute: Compute) -> NDArray[np.float32]:
    """Of all these rows, end to end, and the same on every rank."""
    lengths: list[int] = []
    given: dict[int, Row] = {}

    def read() -> None:
        lengths.extend(map(rows.length_of, numbers))
        given.update({n: rows[numbers[n]] for n in dealt(list(map(rows.work_of, numbers)), own)})

    on_all_ranks(read, all_ranks())  # one host's cache may be damaged
    values = torch.full((sum(lengths),), torch.inf, dtype=torch.float32, device="cpu")
    parts = values.split(lengths)
    for part, result in zip((parts[n] for n in given), compute(list(given.values())), strict=True):
        part.copy_(torch.as_tensor(result)[: len(part)].detach().nan_to_num(-torch.inf, -torch.inf, -torch.inf))
    return reduce_over(values, all_ranks(), dist.ReduceOp.MIN).numpy()


class _FieldDraft:
    """Of the ranks that share a cache, the first to make its folder writes it. That needs no locks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder.with_suffix(f".{broadcast_json(uuid.uuid4().hex, dist.group.WORLD)}.partial")
        self._is_own = self._replaces = False

    def on_disk(self, work: Callable[..., None], *arguments: Any) -> None:
        """Call on every rank."""
        outside_timeout(writing_in(self._folder.parent)(lambda: work(*arguments)))

    def start(self, tokens: int) -> None:
        with suppress(FileExistsError):
            self._path.mkdir()
            self._is_own, self._replaces = True, self._folder.exists()
            with (self._path / _VALUES).open("wb") as file:
                file.truncate(4 * tokens)

    def write(self, rows: Rows, numbers: range, values: NDArray[np.float32]) -> None:
        if self._is_own:  # not through a map, where a full disk would kill the process
            with (self._path / _VALUES).open("r+b") as file:
                for document in (each for number in numbers for each in rows.places_of(number)):
                    file.seek(4 * document.start)
                    file.write(values[: len(document)].data)
                    values = values[len(document) :]

    def finish(self) -> None:
        if self._is_own:
            sync(self._path / _VALUES)
            write_summary(self._path / _CHECKSUM, seal(self._path / _VALUES))
            (publish if self._replaces else publish_first)(self._path, self._folder)

    def close(self) -> None:
        if self._is_own:
            shutil.rmtree(self._path, ignore_errors=True)
