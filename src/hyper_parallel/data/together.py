"""Preparing data on the ranks of a run, however long that takes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch
import torch.distributed as dist

from hyper_parallel.config import DataConfig
from hyper_parallel.core.agreement import gather_json
from hyper_parallel.core.collectives import all_ranks, reduce_over
from hyper_parallel.data.prepare import PreparedData, differences, prepare_data
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import DataError, HyperParallelError, error_named

Result = TypeVar("Result")

_SECONDS_BETWEEN_CALLS = 0.2


def prepare_on_ranks(data: DataConfig, tokenizer: Tokenizer | None, *, vocab_size: int, seed: int) -> PreparedData:
    """`prepare_data` on every rank of a world. Hosts may share a cache, or each build their own."""
    prepared = outside_timeout(lambda: prepare_data(data, tokenizer, vocab_size=vocab_size, seed=seed))
    descriptions = gather_json(prepared.description, dist.group.WORLD)
    for rank, description in enumerate(descriptions):
        if found := differences(descriptions[0], description):
            raise DataError(
                f"Ranks 0 and {rank} see different data ({'; '.join(found)}). "
                "Give every host the same files, or one data.cache_dir."
            )
    return prepared


def outside_timeout(work: Callable[[], Result]) -> Result:
    """Call on every rank. It returns when `work`, which must not communicate, is done on all, or raises on all.

    The work runs in a thread while the ranks keep calling each other, so only a dead rank meets the timeout.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while True:  # at the pace of the ranks that are busy
        is_done = bool(wait([outcome], _SECONDS_BETWEEN_CALLS).done)
        error = outcome.exception() if is_done else None
        state = torch.tensor([int(not is_done), int(error is not None)], device="cpu")
        is_any_busy, has_any_failed = reduce_over(state, all_ranks(), dist.ReduceOp.MAX).tolist()
        if has_any_failed:
            message = str(error) if isinstance(error, HyperParallelError) else f"Rank {dist.get_rank()}: {error!r}"
            failures = gather_json(error and [type(error).__name__, message], dist.group.WORLD)
            raise error or error_named(*next(filter(None, failures)))
        if not is_any_busy:
            return outcome.result()
