"""Stock models of many families, loaded from their files, equal themselves in one process."""

import pytest

from hyper_parallel import forward_backward, plan_of
from hyper_parallel.config import MemoryConfig
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.distributed.apply import parallelism_of
from tests.support.models import FAMILIES, document, micro_batch, tiny_model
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


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("bloom", "mamba")])
@on_ranks(1)
def test_packed_rows_stay_whole_and_get_no_dense_mask(family):
    model, tensors = parallel_copy(tiny_model(family)), []
    assert parallelism_of(model).loss.traits.attends_by_document
    block = model.get_submodule(plan_of(model).blocks[0])
    block.register_forward_pre_hook(lambda _, *given: tensors.extend(tensors_in(given)), with_kwargs=True)
    forward_backward(model, [micro_batch([[document(11, 5, 0), document(26, 5, 1)]])])
    assert tensors[0].shape[:2] == (1, 37)
    assert not [tensor for tensor in tensors if tensor.shape[-2:] == (37, 37)]


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_the_models_own_loss(family):
    stock = tiny_model(family)
    assert_matches(parallel_copy(stock, MemoryConfig(loss="full")), stock, steps=1)
