"""Rows of pairs go to the data ranks by their work."""

import random

import pytest
from datasets import Dataset

from hyper_parallel.config import DataConfig
from hyper_parallel.data import prepare_data
from hyper_parallel.data.batching.dealing import dealt
from tests.support.data import byte_tokenizer


@pytest.mark.parametrize("seed", range(20))
def test_each_row_is_dealt_once_and_ranks_differ_by_at_most_one_row(seed):
    draws = random.Random(seed)
    work, ranks = [draws.randint(1, 99) for _ in range(draws.randint(1, 30))], draws.randint(2, 5)
    shares = [dealt(work, slice(rank, None, ranks)) for rank in range(ranks)]
    assert sorted(row for share in shares for row in share) == list(range(len(work)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    loads = [sum(work[row] for row in share) for share in shares]
    assert max(loads) - min(loads) <= max(work)


def test_a_step_has_the_same_pairs_on_any_ranks_and_those_that_run_together_are_alike(tmp_path):
    sizes = [(2, 30), (40, 2), (2, 4), (2, 29)]  # a long prompt counts once
    pairs = [{"prompt": "p" * prompt, "chosen": "a" * answer, "rejected": "b" * answer} for prompt, answer in sizes]
    config, dataset = DataConfig(seq_len=64, packing=False, cache_dir=tmp_path), Dataset.from_list(pairs)
    data = prepare_data(config, byte_tokenizer(), vocab_size=260, seed=0, dataset=dataset, records="pairs")
    shortest, by_answer_29, by_answer_30, by_prompt = sorted(map(len, next(data.steps(4)).rows))
    shares = [list(map(len, next(data.steps(4, rank, 2)).rows)) for rank in range(2)]
    assert shares == [[by_answer_30, shortest], [by_answer_29, by_prompt]]
