"""A token field that is computed once and kept beside the tokens."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset

from hyper_parallel.config import DataConfig
from hyper_parallel.data import collate, prepare_on_ranks, store_field, stored_field
from hyper_parallel.errors import DataError
from tests.support.data import evaluation_rows, ids_of, training_rows
from tests.support.ranks import on_ranks

PAIRS = [
    {"prompt_ids": [5 + n] * (1 + n % 4), "chosen_ids": [3] * (1 + n % 7), "rejected_ids": [4] * (1 + n % 5)}
    for n in range(41)
]
ALONE = {"data_rank": 0, "data_ranks": 1, "rows_at_once": 4}


def expected(row):
    """It depends only on a token and its document, as a model's score does."""
    first_tokens = row.input_ids[np.arange(len(row)) - row.position_ids]
    return (-first_tokens - row.position_ids / 64 - row.input_ids / 4096).astype(np.float32)


def compute(rows):
    return [torch.tensor([*expected(row), 9.0]) for row in rows]


def assert_carried(data):
    rows = [*training_rows(data), *evaluation_rows(data), *next(data.steps(3)).rows]
    assert all(np.array_equal(row.token_fields["score"], expected(row)) for row in rows)
    assert collate(rows)["score"].dtype == torch.float32


def test_stored_values_hold_for_any_packing_and_held_out_share(prepare, tmp_path):
    first = prepare(PAIRS, kind="pairs", seq_len=16, packing=True, eval=0.2)
    assert stored_field(first, "score", "a") is None
    stored = store_field(first, "score", "a", compute, **ALONE)
    assert_carried(stored)
    assert stored.description == first.description
    assert ids_of(next(stored.steps(5)).rows) == ids_of(next(first.steps(5)).rows)

    other = prepare(train=tmp_path / "records-0.jsonl", kind="pairs", seq_len=16, eval=0.5, seed=1)
    assert_carried(stored_field(other, "score", "a"))
    assert_carried(store_field(other, "score", "a", lambda rows: pytest.fail("It is stored."), **ALONE))
    assert stored_field(other, "score", "b") is None


def test_nothing_is_kept_of_a_failed_computation_and_damage_is_found(prepare, tmp_path):
    data = prepare(PAIRS, kind="judged")
    with pytest.raises(DataError, match="not finite"):
        store_field(data, "score", "a", lambda rows: [np.full(len(row), np.nan) for row in rows], **ALONE)
    assert not list(tmp_path.rglob("field-*"))
    assert_carried(store_field(data, "score", "a", compute, **ALONE))
    (values,) = tmp_path.rglob("field-*/values")
    values.write_bytes(values.read_bytes()[::-1])
    with pytest.raises(DataError, match="damaged"):
        stored_field(data, "score", "a")


def test_of_two_runs_that_compute_at_once_both_use_the_firsts_values(prepare):
    data = prepare(PAIRS[:3], kind="pairs")

    def overtaken(rows):
        store_field(data, "score", "a", compute, **ALONE)
        return [each + 1 for each in compute(rows)]

    assert_carried(store_field(data, "score", "a", overtaken, **ALONE))


@on_ranks(4)
def test_hosts_end_up_with_the_same_values_whichever_share_a_cache(tmp_path):
    rank, computed = dist.get_rank(), []

    def prepared(cache):
        config = DataConfig(seq_len=16, eval=0.1, cache_dir=tmp_path / cache)
        return prepare_on_ranks(config, None, vocab_size=99, seed=0, records="pairs", dataset=Dataset.from_list(PAIRS))

    def counting(rows):
        computed.append(len(rows))
        return compute(rows)

    dealt = {"data_rank": rank // 2, "data_ranks": 2, "rows_at_once": 3}
    store_field(prepared("a"), "score", "key", lambda rows: [each + 1 for each in compute(rows)], **dealt)
    for caches in ("aabc", "abcd"):  # some hosts have other values or none
        data = prepared(caches[rank])
        assert stored_field(data, "score", "key") is None
        assert_carried(store_field(data, "score", "key", counting, **dealt))
    total = torch.tensor([sum(computed)])
    dist.all_reduce(total)
    assert total == 2 * 2 * len(training_rows(data) + evaluation_rows(data))
    assert not list(tmp_path.rglob("field-*.partial"))
