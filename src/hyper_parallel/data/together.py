"""Preparing data on the ranks of a run, however long that takes."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch
import torch.distributed as dist

from hyper_parallel.config import DataConfig
from hyper_parallel.core.collectives import all_ranks, reduce_over
from hyper_parallel.data.prepare import PreparedData, differences, prepare_data
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import DataError, HyperParallelError, RunError

Result = TypeVar("Result")

_SECONDS_BETWEEN_CALLS = 0.2


def prepare_on_ranks(data: DataConfig, tokenizer: Tokenizer | None, *, vocab_size: int, seed: int) -> PreparedData:
    """`prepare_data` on every rank of a world. Hosts may share a cache, or each build their own."""
    prepared = outside_timeout(lambda: prepare_data(data, tokenizer, vocab_size=vocab_size, seed=seed))
    descriptions = [prepared.description] * dist.get_world_size()
    dist.all_gather_object(descriptions, prepared.description)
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
    while True:
        is_done = bool(wait([outcome], _SECONDS_BETWEEN_CALLS).done)
        error = outcome.exception() if is_done else None
        state = torch.tensor([not is_done, -1 if error is None else dist.get_rank()])
        is_any_busy, failed_rank = reduce_over(state, all_ranks(), dist.ReduceOp.MAX).tolist()
        if failed_rank >= 0:
            shared = [error if isinstance(error, HyperParallelError) else RunError(f"Rank {failed_rank}: {error!r}")]
            dist.broadcast_object_list(shared, src=failed_rank)
            raise error or shared[0]
        if not is_any_busy:
            return outcome.result()
        if is_done:
            time.sleep(_SECONDS_BETWEEN_CALLS)
