"""oneDNN's products, on any processor that has the library."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from hyper_parallel.config import MemoryConfig
from hyper_parallel.core import matrix_library
from hyper_parallel.models import projections
from tests.distributed.test_compile import ROWS, compiled, graphs_compiled_by
from tests.support.models import tiny_model
from tests.support.parity import assert_near
from tests.support.ranks import on_ranks
from tests.support.steps import assert_matches, assert_step_matches, parallel_copy

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@contextmanager
def always_onednn():
    preference = {"LEAST_WEIGHTS": 1, "prefers_onednn": lambda: True}
    spy = mock.patch.object(matrix_library, "onednn_product", wraps=matrix_library.onednn_product)
    with (
        mock.patch.multiple(matrix_library, **preference),
        mock.patch.multiple(projections, **preference),
        spy as calls,
    ):
        yield calls


@pytest.mark.parametrize("shape", [(5,), (0, 5), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_linear_layer_of_any_shape(shape, is_transposed):
    sizes = (shape, (5, 4) if is_transposed else (4, 5), (4,))
    inputs, weight, bias = leaves = [torch.randn(size, requires_grad=True) for size in sizes]
    ours = matrix_library.onednn_linear(inputs, weight, bias, is_transposed)
    theirs = inputs @ (weight if is_transposed else weight.T) + bias
    gradients = [torch.autograd.grad(each.square().sum(), leaves) for each in (ours, theirs)]
    for actual, expected in zip((ours, *gradients[0]), (theirs, *gradients[1]), strict=True):
        assert_near(actual, expected)
    assert gradients[0][1].is_contiguous()


@pytest.mark.parametrize(
    ("family", "strategy", "recompute"),
    [("llama", {}, "selective"), ("gpt2", {"tp": 2}, "none"), ("qwen2_moe", {"pp": 2, "pp_schedule": "zbv"}, "none")],
)
@on_ranks(2)
def test_training_matches_one_process(family, strategy, recompute):
    stock = tiny_model(family, num_hidden_layers=4)
    with always_onednn() as calls:
        assert_matches(parallel_copy(stock, MemoryConfig(recompute=recompute), **strategy), stock, steps=1)
    assert calls.called


@on_ranks(1)
def test_compiled_blocks_use_it_in_one_graph():
    stock = tiny_model("llama")
    with always_onednn() as calls, graphs_compiled_by() as graphs:
        assert_step_matches(compiled(stock), stock, ROWS)
    assert graphs.call_count == 1
    assert graphs.call_args.args[1].print_readable(False).count("hyper_parallel.product") == 7 * 3
    assert calls.called
