"""What an accelerator's rank takes of its host, and that `auto` stays within it."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from benchmarks.cpu_runs import config_of
from benchmarks.known_runs import model_folder
from hyper_parallel.auto_parallel import estimate, load_device
from hyper_parallel.blueprint import Blueprint, resolve_auto
from hyper_parallel.checkpoint.snapshot import Snapshots
from hyper_parallel.config import load_config
from hyper_parallel.distributed import forward_backward
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.optimizers import build_optimizers
from tests.support.ranks import on_ranks

GIB = 2**30


@contextmanager
def pinned_blocks():
    """The sizes of the blocks that torch's allocator would make: a new one when none of that power of two is free."""
    made, free = [], []

    def counted(make):
        def counting(*arguments, **options):
            tensor = make(*arguments, **options)
            if options.get("pin_memory") and tensor.numel():
                size = 2 ** (tensor.nbytes - 1).bit_length()
                (free.remove if size in free else made.append)(size)
                weakref.finalize(tensor.untyped_storage(), free.append, size)
            return tensor

        return counting

    with mock.patch.multiple(torch, zeros=counted(torch.zeros), empty=counted(torch.empty)):
        yield made


@pytest.mark.cuda(cards=2)
@pytest.mark.parametrize(("offload", "micro_batches"), [("optimizer", 1), ("all", 1), ("all", 3)])
@pytest.mark.one_case_in(9)
@on_ranks(2, device="cuda")
def test_the_estimate_has_the_pinned_blocks_and_the_checkpoints_copy(offload, micro_batches):
    settings = f"data.seq_len=16 memory.offload={offload} train.precision=fp32 model.overrides.vocab_size=1100"
    settings += f" train.global_batch={2 * micro_batches}"
    config, ids = resolve_auto(config_of("dense", settings), get_platform()), torch.full((1, 16), 5)
    (stage,) = estimate(config, 2, "h100").stages  # first, or `torch.device` would remember the counting functions
    with pinned_blocks() as blocks:
        model = Blueprint.of(config).build()
        optimizers = build_optimizers(model, config.optimizer)
        forward_backward(model, [{"input_ids": ids, "labels": ids}] * micro_batches)
        for optimizer in optimizers:
            optimizer.step(0.0)
    states = {name: state for optimizer in optimizers for name, state in optimizer.state.items()}
    state = [value for each in states.values() for value in each.values() if value.ndim]
    unpinned = sum(value.nbytes for value in state if not value.is_pinned())
    saved = sum(part.values.nbytes for part in Snapshots().take(model, states, ()) if part.section != "random")

    assert stage.host_gib * GIB == sum(blocks) + unpinned, (stage.host_gib * GIB, blocks, unpinned)
    assert stage.checkpoint_gib * GIB == pytest.approx(saved, rel=1e-3)  # which has each count of steps too


def llama(settings, host_gib=200):
    usual = [f"model.path={model_folder('llama-3.2-1b')}", "data.packing=false"]
    device = load_device("h100").model_copy(update={"host_memory_gib": host_gib})
    return estimate(load_config(None, [*usual, *settings.split()]), 1, device)


def test_a_swapped_tensors_last_page_is_rounded_up():
    """Each of 16 blocks keeps only its input, of 2,048 bf16 values a token. A page is 4,096 tokens of that."""
    swapping = "memory.swap=blocks memory.recompute=full"
    found = [llama(f"{swapping} data.seq_len={tokens}").stages[0].host_gib for tokens in (6144, 6145, 8192, 8193)]
    assert found == pytest.approx([16 * mib / 1024 for mib in (24, 32, 32, 32 + 1 / 256)])


def test_auto_swaps_only_what_the_host_has_left():
    settings = "data.seq_len=32768 memory.budget_gib=30 memory.offload=optimizer"
    fixed = llama(f"{settings} memory.swap=none").stages[0]
    free, room = llama(f"{settings} memory.swap=blocks").stages[0], fixed.host_gib + fixed.checkpoint_gib + 3
    assert free.host_gib + free.checkpoint_gib > room
    for swap in ("blocks", "auto"):
        limited = llama(f"{settings} memory.swap={swap}", room)
        assert limited.has_headroom
        assert limited.stages[0].host_gib + limited.stages[0].checkpoint_gib <= room


def test_a_host_too_small_for_a_checkpoint_is_named_and_changes_no_choice():
    settings = "data.seq_len=32768 memory.budget_gib=40 memory.swap=none"
    roomy, cramped = llama(settings), llama(settings, host_gib=8)
    assert (roomy.fits, cramped.fits, cramped.chosen) == (True, False, roomy.chosen)
    assert "13.8 GiB of 8 on the host: it does not fit" in cramped.verdict
