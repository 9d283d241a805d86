"""An optimizer that would train nothing says so."""

import pytest
import torch
from torch import nn

from hyper_parallel import Strategy, forward_backward, parallelize
from hyper_parallel.distributed.apply import probe_on_ranks
from hyper_parallel.errors import ConfigError
from tests.support.models import tiny_model, uneven_rows
from tests.support.ranks import on_ranks
from tests.support.steps import own_micro_batches


@pytest.mark.parametrize("strategy", [{}, {"tp": 2}, {"pp": 2}], ids=str)
@on_ranks(2)
def test_an_optimizer_from_before_parallelize_is_refused(strategy):
    model = tiny_model("llama")
    early = torch.optim.AdamW(model.model.layers[1].mlp.parameters())
    parallelize(model, Strategy(**strategy))
    forward_backward(model, own_micro_batches(model, uneven_rows()))
    with pytest.raises(ConfigError, match=r"This AdamW optimizer holds 3 parameter.* after fully_shard or parallelize"):
        early.step()

    unrelated = nn.Parameter(torch.ones(2))
    torch.optim.SGD([*model.parameters(), unrelated], lr=0.1).step()


@pytest.mark.parametrize("zero", [1, 3])
@on_ranks(2)
def test_the_probe_leaves_the_trained_parameters_in_the_model(zero):
    model = parallelize(tiny_model("llama"), Strategy(zero=zero))
    trained = list(map(id, model.parameters()))
    assert probe_on_ranks(model).is_causal
    assert list(map(id, model.parameters())) == trained
