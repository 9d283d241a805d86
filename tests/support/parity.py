"""Comparing a sharded model with the stock one in one process."""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.apply import parallelism_of, plan_of

TOLERANCE = 1e-4


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_near(actual, expected, what="", floor=0.0, layout=None):
    """Within `TOLERANCE` of the expected tensor's norm, or of `floor` if that is more.

    Each rank checks its own part against its share of the allowed error, which takes no communication.
    """
    expected, layout, own = (
        whole(expected).double().cpu(),
        layout or layout_of(actual),
        local_of(actual).detach().double().cpu(),
    )
    assert layout.shape == expected.shape, f"{what}: shape {layout.shape}, expected {expected.shape}"
    own_expected = torch.full_like(own, torch.nan)
    layout.take(expected, own_expected)
    error = (own - own_expected).norm().item() * math.prod(group.size() for group in layout.split_over) ** 0.5
    scale = max(expected.norm().item(), floor)
    assert error <= TOLERANCE * scale, f"{what}: off by {error:.3g} in {scale:.3g}"


def assert_same_gradients(model, stock):
    expected = dict(stock.named_parameters())
    assert [name for name, _ in model.named_parameters()] == _held(model, expected)
    # A gradient that is zero in exact arithmetic (a key's bias) is only the rounding noise of the others.
    noise = 1e-4 * max((param.grad.norm().item() for param in expected.values() if param.grad is not None), default=0)
    for name, param in model.named_parameters():
        if expected[name].grad is None:
            assert param.grad is None, f"{name} has a gradient, and the stock one has none"
        else:
            assert param.grad is not None, f"{name} has no gradient"
            gradient = expected[name].grad
            if gradient.norm() <= TOLERANCE * noise:  # the stock one is all noise, so the exact zero is the oracle
                error = _whole_norm(param.grad, layout_of(param))  # noise falls unevenly on the ranks' few values
                assert error <= TOLERANCE * noise, f"gradient of {name}: {error:.3g} in place of zero"
            else:
                assert_near(param.grad, gradient, f"gradient of {name}", noise, layout_of(param))


def _whole_norm(tensor, layout):
    square = local_of(tensor).detach().double().square().sum()
    for group in layout.split_over:
        dist.all_reduce(square, group=group)
    return square.sqrt().item()


def assert_same_weights(model, stock):
    expected = stock.state_dict()
    actual = model.state_dict()
    held = set(_held(model, dict(stock.named_parameters())))
    assert list(actual) == [name for name in expected if name in actual or name in held or not _is_staged(model)]
    for name, tensor in actual.items():
        assert_near(tensor, expected[name], name)


def _is_staged(model):
    return any(layout_of(param).staging for param in model.parameters())


def _held(model, names):
    """Those of `names` that this rank should have: all, unless it is part of a pipeline."""
    if not _is_staged(model):
        return list(names)
    rank = parallelism_of(model).meshes.named["pp"].get_local_rank()
    return [name for name in names if rank in plan_of(model).pipeline_ranks_of(name)]


def assert_trains_alike(model, stock, loss_of, steps=3, optimizer=lambda params: torch.optim.SGD(params, lr=0.1)):
    """`loss_of(model, step, rank)` on each rank's model, against its mean over ranks on the stock one."""
    optimizers = [optimizer([p for p in each.parameters() if p.requires_grad]) for each in (model, stock)]
    for step in range(steps):
        loss_of(model, step, dist.get_rank()).backward()
        for rank in range(dist.get_world_size()):
            (loss_of(stock, step, rank) / dist.get_world_size()).backward()
        assert_same_gradients(model, stock)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, stock)


def assert_rounded_alike(pairs, case=None):
    for index, (actual, exact) in enumerate(pairs):
        assert (actual - exact).norm() <= 0.02 * max(exact.norm(), 1), (case, index)  # a few roundings to bf16
