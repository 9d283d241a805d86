"""Training a parallel Hugging Face model beside the stock one."""

import copy

import torch
import torch.distributed as dist

from hyper_parallel import Strategy, clip_grad_norm_, forward_backward, parallelize, plan_of
from hyper_parallel.blueprint import Blueprint, resolve_auto
from hyper_parallel.config import load_config
from hyper_parallel.platform import get_platform
from tests.support.models import micro_batches, stock_backward, uneven_rows
from tests.support.parity import assert_near, assert_same_gradients, assert_same_weights


def parallel_copy(stock, memory=None, **strategy):
    return parallelize(copy.deepcopy(stock), Strategy(**strategy), memory=memory)


def blueprint_of(path, *overrides):
    return Blueprint.of(resolve_auto(load_config(None, [f"model.path={path}", *overrides]), get_platform()))


def own_micro_batches(model, rows, size=2):
    plan = plan_of(model)
    return micro_batches(rows, plan.data_rank(dist.get_rank()), plan.data_ranks, size)


def shared_stock_backward(stock, rows):
    """The first rank runs the stock model, and the others, which have the same one, copy its results."""
    if dist.get_world_size() == 1 or stock.device.type != "cpu":
        return stock_backward(stock, rows)
    sent = [None]
    if dist.get_rank() == 0:
        losses = [None if each is None else each.detach() for each in stock_backward(stock, rows)]
        sent = [(losses, [param.grad for param in stock.parameters()])]
    dist.broadcast_object_list(sent, device=torch.device("cpu"))
    losses, gradients = sent[0]
    for param, gradient in zip(stock.parameters(), gradients, strict=True):
        param.grad = gradient
    return losses


def assert_step_matches(model, stock, rows, size=2):
    metrics = {}
    loss = forward_backward(model, own_micro_batches(model, rows, size), metrics)
    expected_loss, expected_balance = shared_stock_backward(stock, rows)
    assert_near(loss, expected_loss, "loss")
    assert ("aux_loss" in metrics) == (expected_balance is not None)
    if expected_balance is not None:
        assert_near(metrics["aux_loss"], expected_balance, "balance loss")
    assert_same_gradients(model, stock)


def assert_matches(model, stock, rows_of=uneven_rows, steps=3, size=2):
    """The loss, every gradient before clipping, the norm, and the weights at the end."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, stock)]
    for step in range(steps):
        assert_step_matches(model, stock, rows_of(step), size)
        norm = clip_grad_norm_(model.parameters(), 0.5)
        assert_near(norm, torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5), "norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, stock)
