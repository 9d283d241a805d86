"""Seeing what recomputing and swapping do, on the CPU."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import torch

from hyper_parallel.core.activation_memory.stash import Stash
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.core.torch_private import OperatorMode, local_of
from hyper_parallel.distributed.activations import policies
from hyper_parallel.platform import Platform


class LateCopy:
    """The worst that a stream may do: it copies only when waited for, holds NaN until then, and keeps nothing alive."""

    def __init__(self, log, targets, sources):
        self.nbytes, self.is_done, self.was_freed_early = sum(source.nbytes for source in sources), False, False
        self._log, self._pairs = log, [(weakref.ref(t), weakref.ref(s)) for t, s in zip(targets, sources, strict=True)]
        for target in targets:
            target.view(torch.uint8).fill_(0xFF)
        log.append(("start", self))

    def wait(self):
        self._log.append(("wait", self))
        for target, source in self._pairs:
            if target() is None or source() is None:
                self.was_freed_early = True
            else:
                target().copy_(source())
        self.is_done = True


@contextmanager
def late_copies():
    """Yields the list of `(event, copy)`. Every copy that is started inside must be waited for inside."""
    log = []
    with mock.patch.object(Platform, "start_copies", lambda _, targets, sources: LateCopy(log, targets, sources)):
        yield log
    assert all(copy.is_done and not copy.was_freed_early for copy in started(log))


def started(log):
    return [copy for event, copy in log if event == "start"]


class Allocations(OperatorMode):
    """Follows the storages that operators make while it is entered, apart from the host's pages."""

    def __init__(self):
        super().__init__()
        self._storages, self._pages = weakref.WeakSet(), weakref.WeakSet()
        self.peak_bytes = 0

    def run(self, operator, args, kwargs):
        output = operator(*args, **kwargs)
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in(output):
            if operator is torch.ops.aten.zeros.default and tensor.dtype == torch.uint8:
                self._pages.add(tensor.untyped_storage())
            elif tensor.untyped_storage() not in given and not operator.name().startswith("aten::set_"):
                self._storages.add(tensor.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, self.device_bytes)
        return output

    @property
    def device_bytes(self):
        return sum(storage.nbytes() for storage in self._storages)


def live_stashes():
    return [item for item in gc.get_objects() if type(item) is Stash]


@contextmanager
def without_collector():
    """What is freed inside is freed at once, and not whenever cycles are next collected."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def take_gradients(model):
    gradients = {name: local_of(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def assert_identical(actual, expected):
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def swapping_small_tensors():
    """Tiny models have no tensor of the size that attention's policy asks for."""
    return mock.patch.object(policies, "_LEAST_SWAPPED_BYTES", 64)
