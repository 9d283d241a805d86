"""The trainer's step, which clips and casts inside the update, beside the same work in separate passes."""

import copy
from unittest import mock

import pytest
import torch

from hyper_parallel import MixedPrecisionPolicy, Strategy, clip_grad_norm_, forward_backward, parallelize
from hyper_parallel.config import OptimizerConfig
from hyper_parallel.core.fully_shard.weights import CopiedWeights
from hyper_parallel.trainer.optimizers import build_optimizers
from hyper_parallel.trainer.step import take_step
from tests.support.models import tiny_model, uneven_rows
from tests.support.ranks import on_ranks
from tests.support.steps import own_micro_batches


def mixed(stock, **strategy):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return parallelize(copy.deepcopy(stock), Strategy(**strategy), mp_policy=policy)


def assert_same_as_separate_passes(name, strategy, device="cpu"):
    """Each step starts from the same weights, so that only the update's own rounding differs."""
    fused, apart = (mixed(tiny_model("llama", head_dim=8).to(device), **strategy) for _ in range(2))
    optimizers = [build_optimizers(each, OptimizerConfig(name=name, weight_decay=0.1)) for each in (fused, apart)]
    for step in range(3):
        batches = own_micro_batches(fused, uneven_rows(step))
        metrics = take_step(fused, optimizers[0], batches, lr=0.01, clip_norm=0.05)
        loss, norm = forward_backward(apart, batches), clip_grad_norm_(apart.parameters(), 0.05)
        assert norm > 0.05
        assert (metrics["loss"], metrics["grad_norm"]) == (loss.item(), norm.item())
        for optimizer in optimizers[1]:
            optimizer.step(0.01)
        apart.zero_grad()
        for actual, expected in zip(fused.parameters(), apart.parameters(), strict=True):
            assert actual.grad is None
            torch.testing.assert_close(actual.to_local(), expected.to_local())
            expected.to_local().detach().copy_(actual.to_local().detach())


@pytest.mark.parametrize("strategy", [{"zero": 1}, {"zero": 2}, {"zero": 3}], ids=str)
@pytest.mark.parametrize("name", ["adamw", "sgd", "muon"])
@on_ranks(1, 2)
@pytest.mark.one_case_in(4)
def test_a_step_equals_clipping_updating_and_casting_apart(name, strategy):
    assert_same_as_separate_passes(name, strategy)


@on_ranks(2)
def test_replicas_that_the_optimizer_has_cast_are_not_cast_again_until_others_change_them():
    assert_same_as_separate_passes("adamw", {"zero": 2, "dp_replicate": 2})
    model = mixed(tiny_model("llama"), zero=2, dp_replicate=2)
    optimizers, batches = build_optimizers(model, OptimizerConfig()), own_micro_batches(model, uneven_rows())
    initial = copy.deepcopy(model.state_dict())
    first = take_step(model, optimizers, batches, 0.01, 1.0)["loss"]
    with mock.patch.object(CopiedWeights, "gather", side_effect=AssertionError("cast again")):
        assert take_step(model, optimizers, batches, 0.01, 1.0)["loss"] < first
    model.load_state_dict(initial)
    assert take_step(model, optimizers, batches, 0.01, 1.0)["loss"] == first
