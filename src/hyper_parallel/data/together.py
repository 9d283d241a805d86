"""Preparing data on the ranks of a run, however long that takes."""

import pickle
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from hyper_parallel.batch import Records
from hyper_parallel.config import DataConfig
from hyper_parallel.config.values import Auto
from hyper_parallel.core.communication.agreement import broadcast_json, gather_json
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.data.cache.folders import digest
from hyper_parallel.data.given import without_splits
from hyper_parallel.data.media.processor import MediaProcessor
from hyper_parallel.data.prepare import PreparedData, differences, prepare_data
from hyper_parallel.data.reading.data_sets import Revision, datasets_cache
from hyper_parallel.data.reading.sources import OpenSource, open_hub_sources, resolve_hub_sources
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import DataError

Result = TypeVar("Result")


def prepare_on_ranks(
    data: DataConfig,
    tokenizer: Tokenizer | None,
    *,
    vocab_size: int,
    seed: int,
    token_fields: Sequence[str] = (),
    document_fields: Sequence[str] = (),
    records: Records = "text",
    needs_endings: bool = False,
    dataset: Any = None,
    processor: MediaProcessor | None = None,
    towers: Auto | bool = "auto",
) -> PreparedData:
    """`prepare_data` on every rank of a world. Hosts may share a cache, or each build their own."""
    opened = _open_hub_sources(without_splits(data, dataset))
    prepared = outside_timeout(
        lambda: prepare_data(
            data,
            tokenizer,
            vocab_size=vocab_size,
            seed=seed,
            opened=opened,
            token_fields=token_fields,
            document_fields=document_fields,
            records=records,
            needs_endings=needs_endings,
            dataset=dataset,
            processor=processor,
            towers=towers,
        )
    )
    descriptions = gather_json(prepared.description | prepared.evaluation_checksums, dist.group.WORLD)
    for rank, description in enumerate(descriptions):
        if found := differences(descriptions[0], description):
            remedy = (
                "Give every host the same files, or one data.cache_dir."
                if dataset is None
                else "Give every rank the whole Dataset, and the same seed for any shuffle or split."
            )
            raise DataError(f"Ranks 0 and {rank} see different data ({'; '.join(found)}). {remedy}")
    return prepared


def once_for_each_cache(cache: Path, work: Callable[[], Result]) -> Result:
    """Call on every rank. Of those that share the folder `cache`, one does the `work`, and all get its result.

    That one is the first to make a folder there, which is atomic even on file systems that have no locks.
    """
    this_call = broadcast_json(uuid.uuid4().hex, dist.group.WORLD)
    # Results hold paths, which are of no use to a host that mounts the cache elsewhere.
    claim = cache.expanduser() / ".locks" / f"hyper-parallel-{digest([this_call, str(cache)])}"
    with ExitStack() as cleanup:

        def work_if_first() -> list[Result]:
            try:
                claim.mkdir(mode=0o700, parents=True)
            except FileExistsError:
                return []
            except OSError:  # a read-only cache has all that is needed, or the work says what it lacks
                return [work()]
            cleanup.callback(shutil.rmtree, claim, ignore_errors=True)
            result = work()
            (claim / "result").write_bytes(pickle.dumps(result))
            return [result]

        own = outside_timeout(work_if_first)
        return outside_timeout(lambda: own[0] if own else pickle.loads((claim / "result").read_bytes()))


def _open_hub_sources(data: DataConfig) -> dict[int, OpenSource]:
    resolved = outside_timeout(lambda: resolve_hub_sources(data) if dist.get_rank() == 0 else {})
    revisions = {place: Revision(*each) for place, each in broadcast_json(list(resolved.items()), dist.group.WORLD)}
    return once_for_each_cache(datasets_cache(), lambda: open_hub_sources(data, revisions)) if revisions else {}
