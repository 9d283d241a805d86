"""Tensor, sequence and context parallelism, alone and together, equal the stock model in one process."""

import pytest

from tests.support.models import FAMILIES, tiny_model
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, blueprint_of, parallel_copy

TRANSFORMERS = [family for family in FAMILIES if family != "mamba"]
WITH_CONTEXT = [family for family in TRANSFORMERS if family not in ("bloom", "mixtral")]


@pytest.mark.parametrize("family", TRANSFORMERS)
@on_ranks(2)
def test_tensor_parallel(family, saved_models):
    assert_matches(blueprint_of(saved_models / family, "parallel.tp=2").build(), tiny_model(family))


@pytest.mark.parametrize("family", [family for family in TRANSFORMERS if family not in ("opt", "bloom")])
@on_ranks(4)
def test_sequence_parallel_with_shared_kv_heads(family, saved_models):
    assert_matches(blueprint_of(saved_models / family, "parallel={tp: 4, sp: true}").build(), tiny_model(family))


@pytest.mark.parametrize("mode", ["ulysses", "ring"])
@pytest.mark.parametrize("family", WITH_CONTEXT)
@on_ranks(2)
def test_context_parallel(family, mode):
    stock = tiny_model(family)
    assert_matches(parallel_copy(stock, cp=2, cp_mode=mode), stock)
