"""Runs test bodies on real ranks, which stay alive from one test to the next."""

import atexit
import faulthandler
import functools
import importlib
import inspect
import logging
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from hyper_parallel.platform import calm_gloo_threads
from tests.simulator.plugin import cards_environment
from tests.support.collector import forget_survivors

TIMEOUT_S = int(os.environ.get("RANK_TIMEOUT_S", 120))  # lower it to find a hang sooner

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
_server_with_cards = forkserver.ForkServer()
_server_with_cards.set_forkserver_preload(["tests.support.preload"])
_SIMULATED_CARDS = 8
_pools = {}
_LARGEST_KEPT = 4  # even idle ranks keep the cores busy, with gloo's threads
_MOST_BYTES = 1.2 * 2**30


def on_ranks(*sizes, device="cpu"):
    """Run the test on every rank of a world of each size. Its arguments must pickle.

    `device` is "cpu", "simulated", or "cuda", which is real cards if there are any and simulated ones if not.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(*, ranks, **arguments):
            run_on_ranks(ranks, body, device=device, **arguments)

        own = [
            parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in inspect.signature(body).parameters.values()
        ]
        test.__signature__ = inspect.Signature([inspect.Parameter("ranks", inspect.Parameter.KEYWORD_ONLY), *own])
        return pytest.mark.parametrize("ranks", sizes, ids=lambda size: f"{size}ranks")(test)

    return decorate


def run_on_ranks(size, function, *, device="cpu", **arguments):
    """Each rank's result of `function(**arguments)`."""
    if device == "cuda" and not torch.cuda.is_available():
        device = "simulated"
    for key in [key for key in _pools if size != key[0] > _LARGEST_KEPT]:
        _pools.pop(key).close()
    pool = _pools.pop((size, device), None) or _Pool(size, device)
    try:
        results = pool.run(function, arguments)
    except BaseException:
        pool.close()  # the other ranks may be stuck in a collective
        raise
    if device != "cuda" and pool.is_bloated:
        pool.close()
    else:
        _pools[size, device] = pool
    return results


class _Skipped(str):
    """A rank's reason."""


class _Pool:
    def __init__(self, size, device):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        with _forking_with_cards() if device == "simulated" else nullcontext():
            for rank in range(size):
                ours, theirs = _context.Pipe()
                arguments = (rank, size, device, f"{self._folder.name}/store", theirs, dict(os.environ))
                self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
                self._processes[-1].start()
                self._pipes.append(ours)
                theirs.close()

    def run(self, function, arguments):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        results, deadline = {}, time.monotonic() + TIMEOUT_S
        while len(results) < len(self._pipes):
            waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in results}
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                pytest.fail(f"ranks {list(waiting.values())} did not finish in {TIMEOUT_S} s", pytrace=False)
            for pipe in ready:
                try:
                    error, results[waiting[pipe]] = pipe.recv()
                except EOFError:
                    error = "the process died"
                if isinstance(error, _Skipped):
                    pytest.skip(error)
                if error:
                    pytest.fail(f"rank {waiting[pipe]}: {error}", pytrace=False)
        return [results[rank] for rank in sorted(results)]

    @property
    def is_bloated(self):
        """After a real model. New ranks are forked in a moment."""
        return any(psutil.Process(process.pid).memory_info().rss > _MOST_BYTES for process in self._processes)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


@contextmanager
def _forking_with_cards():
    """A process gets its simulated cards before it imports torch, so such ranks have a fork server of their own."""
    with (
        mock.patch.dict(os.environ, cards_environment(_SIMULATED_CARDS), clear=True),
        mock.patch.object(forkserver, "connect_to_new_process", _server_with_cards.connect_to_new_process),
    ):
        yield


def _serve(rank, size, device, store, pipe, environment):
    os.environ.update(environment)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    faulthandler.enable()
    backend = "gloo"
    if device != "cpu":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size <= torch.cuda.device_count():  # NCCL refuses two ranks on one card
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        module, name, arguments = pipe.recv()
        calm_gloo_threads()
        faulthandler.dump_traceback_later(TIMEOUT_S - 1)  # shows where a rank hangs
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            pipe.send((None, function(**arguments)))
        except pytest.skip.Exception as skipped:
            pipe.send((_Skipped(skipped.msg), None))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
        faulthandler.cancel_dump_traceback_later()
        logging.getLogger("hyper_parallel").setLevel(logging.NOTSET)  # a `Run` silences all ranks but the first
        forget_survivors()


@atexit.register
def _close_pools():
    for pool in _pools.values():
        pool.close()
