"""Stock models of many families, loaded from their files, equal themselves in one process."""

import pytest

from hyper_parallel.config import MemoryConfig
from tests.support.models import FAMILIES, tiny_model
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, blueprint_of, parallel_copy


@pytest.mark.parametrize("transport", ["process_group", "peer_memory"])
@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("family", list(FAMILIES)[:8])
@on_ranks(1, 2, 3, 4)
@pytest.mark.one_case_in(11)
def test_every_level_and_transport(family, zero, transport, saved_models):
    model = blueprint_of(saved_models / family, f"parallel.zero={zero}", f"parallel.transport={transport}").build()
    assert_matches(model, tiny_model(family))


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(4)
@pytest.mark.one_case_in(3)
def test_replicas_of_shards(family, saved_models):
    assert_matches(blueprint_of(saved_models / family, "parallel.dp_replicate=2").build(), tiny_model(family))


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_the_models_own_loss(family):
    stock = tiny_model(family)
    assert_matches(parallel_copy(stock, MemoryConfig(loss="full")), stock, steps=1)
