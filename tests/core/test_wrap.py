"""`wrap`, which alone sets a module's forward."""

import ast
import copy
import inspect
import pickle
from functools import partial, wraps
from itertools import permutations
from pathlib import Path

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import hyper_parallel
from hyper_parallel.core.wrap import Order, instead, is_wrapped, wrap, wrappers_of


class Echo(nn.Module):
    name = "own"

    def forward(self, text, *, end=""):
        return f"{text}{self.name}{end}"


def says(word, inner, text, **options):
    return inner(f"{text}{word} ", **options)


def wrapped(module, order):
    return wrap(module, partial(says, order.name), order)


@pytest.mark.parametrize("orders", list(permutations([Order.KERNEL, Order.COMPILE, Order.STEP])))
def test_neither_the_order_of_wrapping_nor_that_of_removing_matters(orders):
    module = Echo()
    handles = {order: wrapped(module, order) for order in orders}
    assert module("", end=".") == "STEP COMPILE KERNEL own."
    assert inspect.signature(module.forward) == inspect.signature(Echo().forward)
    assert [each.args for each in wrappers_of(module, Order.COMPILE)] == [("COMPILE",)]
    for order in orders:
        handles.pop(order).remove()
        assert module("").split() == [each.name for each in sorted(handles, reverse=True)] + ["own"]
    assert not is_wrapped(module)


def test_a_block_ends_its_wrapper_after_an_error_too():
    module = Echo()
    with wrap(module, instead(str.upper), Order.STEP):
        with pytest.raises(TypeError), wrapped(module, Order.STEP):
            assert module("a ") == "A STEP "
            module()
        assert module("a") == "A"
    assert not is_wrapped(module)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_its_own_forward_inside_wrappers_of_its_own(duplicate):
    module = Echo()
    wrapped(module, Order.SHARD)
    twin = duplicate(module)
    twin.name = "twin"
    wrapped(twin, Order.KERNEL)
    assert (module(""), twin("")) == ("SHARD own", "SHARD KERNEL twin")


def test_a_class_that_is_given_later_has_its_forward_run():
    class Doubling(nn.Identity):
        def forward(self, x):
            return 2 * x

    module = nn.Identity()
    with wrap(module, lambda inner, x: inner(x) + 1, Order.SWAP):
        module.__class__ = Doubling
        assert module(3) == 7
    assert (module(3), is_wrapped(module)) == (6, False)


def test_somebody_elses_forward_stays():
    module = Echo()
    theirs = module.forward = partial(says, "theirs", module.forward)
    with wrapped(module, Order.KERNEL):
        assert module("") == "KERNEL theirs own"
    assert module.forward is theirs
    assert is_wrapped(module)
    assert not wrappers_of(module)


def test_wrappers_come_and_go_under_somebody_elses_forward():
    module = Echo()
    swap = wrapped(module, Order.SWAP)
    module.forward = wraps(module.forward)(partial(says, "theirs", module.forward))
    add_hook_to_module(module, ModelHook())
    with wrapped(module, Order.RECOMPUTE):
        assert module("") == "theirs SWAP RECOMPUTE own"
    swap.remove()
    assert module("") == remove_hook_from_module(module)("") == "theirs own"
    assert not wrappers_of(module)


def test_wrapped_layers_compile_into_one_graph_which_they_share():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    run = torch.compile(lambda block, x: block(x), backend=backend, fullgraph=True)
    for _ in range(2):
        block, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
        expected = block(x).sin().cos()
        wrap(block[0], lambda inner, x: inner(x).cos(), Order.SHARD)
        wrap(block[0], lambda inner, x: inner(x).sin(), Order.KERNEL)
        torch.testing.assert_close(run(block, x), expected)
    assert len(graphs) == 1


def sets_a_forward(node):
    match node:
        case (
            ast.Attribute(attr="forward", ctx=ast.Store())
            | ast.Subscript(slice=ast.Constant("forward"), ctx=ast.Store())
        ):
            return True
        case ast.Call(func=ast.Attribute(attr="update"), keywords=keywords):
            return any(each.arg == "forward" for each in keywords)
        case ast.Call(func=ast.Name("setattr") | ast.Attribute(attr="object"), args=[_, ast.Constant("forward"), *_]):
            return True
    return False


def test_no_other_file_sets_a_forward():
    package = Path(hyper_parallel.__file__).parent
    sources = {path.relative_to(package).as_posix(): path.read_text("utf-8") for path in package.rglob("*.py")}
    found = {
        name
        for name, text in sources.items()
        if "forward" in text and any(map(sets_a_forward, ast.walk(ast.parse(text))))
    }
    assert found == {"core/wrap.py"}
