"""A kernel is faulty on one rank. All fall back, and the run still equals one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import MixedPrecisionPolicy, Strategy, forward_backward, parallelize
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.kernels import verdicts
from hyper_parallel.core.optimizer.elementwise import AdamW
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed import kernels
from tests.support.kernels import SITES, planted, require_triton
from tests.support.logs import warnings_heard
from tests.support.models import document, stock_backward, tiny_model, uneven_rows
from tests.support.parity import assert_trains_alike
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.runs import metrics_of, outcome_of, settings, write_records
from tests.support.steps import own_micro_batches
from tests.support.toys import Stack, inputs, mesh_of, shard

pytestmark = pytest.mark.cuda(cards=2)


@pytest.fixture(autouse=True)
def _triton():
    require_triton()


def on_second_rank(site, fault):
    return planted(site, fault if dist.get_rank() == 1 else "none")


def assert_told(heard, site, fault):
    told = [each for each in heard if "All ranks fall back" in each]
    assert bool(told) == (dist.get_rank() == 0)
    for line in told:
        assert SITES[site].kernel in line and "failed on rank 1" in line
        assert ("no kernel image" if fault == "raises" else "is off by") in line


def in_bf16(stock, **strategy):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return parallelize(copy.deepcopy(stock), Strategy(**strategy), mp_policy=policy)


def step(model, is_packed=True):
    batches = own_micro_batches(model, uneven_rows(0, is_packed))
    for batch in () if is_packed else batches:
        del batch["position_ids"]
    return forward_backward(model, batches)


def assert_step_rounds_as_stock(model, stock, is_packed=True):
    """Each gradient is as near to the exact one as the stock model's own in bf16, to a factor."""
    loss, rounded = step(model, is_packed), copy.deepcopy(stock).bfloat16()
    exact_loss, _ = stock_backward(stock, uneven_rows(0, is_packed))
    stock_backward(rounded, uneven_rows(0, is_packed))
    assert abs(loss / exact_loss - 1) < 0.01
    for name, param in model.named_parameters():
        exact, gradient = stock.get_parameter(name).grad, local_of(param.grad)
        own_part = torch.empty_like(gradient)
        layout_of(param).take(exact, own_part)
        assert (gradient - own_part).norm() <= 3 * (rounded.get_parameter(name).grad - exact).norm(), name


def stock_for(site):
    """Each token goes to every expert, so that rounding cannot send it to another."""
    experts = {"num_experts_per_tok": 4, "moe_intermediate_size": 16}
    return (tiny_model("qwen3_moe", **experts) if site == "grouped" else tiny_model("qwen3")).cuda()


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize(
    ("site", "fault", "strategy"),
    [
        ("varlen forward", "raises", {"pp": 2}),
        ("varlen backward", "doubled", {"cp": 2}),
        ("tile backward", "doubled", {"cp": 2, "cp_mode": "ring"}),
        ("sdpa", "doubled", {}),
        ("loss", "raises", {"tp": 2}),
        ("loss gradient", "doubled", {"pp": 2}),
        ("grouped", "doubled", {"ep": 2}),
        ("grouped", "raises", {}),
        ("packing", "doubled", {}),
    ],
    ids=str,
)
@on_ranks(2, device="cuda")
def test_a_step_does_without_the_kernel(site, fault, strategy):
    if site == "grouped" and torch.cuda.get_device_capability()[0] not in (9, 10):
        return
    uses = []
    for each in ("none", fault):
        stock = stock_for(site)
        # The stock model, which is the oracle, must not meet the fault.
        with on_second_rank(site, each) as calls, warnings_heard() as heard:
            model = in_bf16(stock, **strategy)
            calls.clear()
            if each == "none":
                step(model, is_packed=site != "sdpa")
            else:
                stock.set_experts_implementation("eager")
                assert_step_rounds_as_stock(model, stock, is_packed=site != "sdpa")
            uses.append(torch.tensor(len(calls)))
        dist.all_reduce(uses[-1])
    assert uses[0] > 0 and uses[1] == 0
    assert_told(heard, site, fault)


@on_ranks(2, device="cuda")
def test_a_case_that_was_not_foreseen_is_agreed_on_after_the_first_step_and_new_lengths_check_nothing():
    stock = stock_for("varlen forward")
    with (
        on_second_rank("varlen forward", "doubled") as calls,
        mock.patch.object(kernels, "_WIDTH_ATTRIBUTES", ()),
        warnings_heard() as heard,
    ):
        model = in_bf16(stock)
        assert not calls
        assert_step_rounds_as_stock(model, stock)
        assert calls
        calls.clear()
        step(model)  # the first rank now meets the next kernel
        with mock.patch.multiple(verdicts, gather_json=None, in_background=None):
            forward_backward(model, own_micro_batches(model, [[document(length, 5, 0)] for length in (11, 23)]))
        assert not calls
    assert_told(heard, "varlen forward", "doubled")


@on_ranks(2, device="cuda")
def test_with_no_flash_kernel_left_plain_tiles_take_over():
    stock = stock_for("varlen forward")
    with on_second_rank("varlen forward", "raises") as varlen, on_second_rank("tile forward", "raises") as tiles:
        model = in_bf16(stock)
        varlen.clear()
        tiles.clear()
        stock.set_attn_implementation("eager")
        assert_step_rounds_as_stock(model, stock)
    assert not varlen and not tiles


@on_ranks(2, device="cuda")
def test_a_fault_in_the_kernel_that_takes_over_is_agreed_on_too():
    stock = stock_for("varlen forward")
    with (
        on_second_rank("varlen forward", "doubled"),
        planted("tile forward", "doubled" if dist.get_rank() == 0 else "none") as calls,
        mock.patch.object(kernels, "_WIDTH_ATTRIBUTES", ()),
    ):
        model = in_bf16(stock)
        for _ in range(2):
            step(model)
        assert calls
        calls.clear()
        step(model)
    assert not calls


class OurAdamW(AdamW):
    def __init__(self, params):
        super().__init__({str(index): param for index, param in enumerate(params)}, eps=1e-3)

    def step(self):
        super().step(0.01)

    def zero_grad(self):
        for param in self.params.values():
            param.grad = None


@pytest.mark.parametrize("fused_fault", ["none", "doubled"])
@on_ranks(2, device="cuda")
def test_an_optimizer_agrees_without_parallelize(fused_fault):
    def optimizer(params):
        is_stock = params[0] is next(stock.parameters())
        return torch.optim.AdamW(params, 0.01, eps=1e-3, weight_decay=0) if is_stock else OurAdamW(params)

    stock = Stack()
    model = shard(copy.deepcopy(stock), mesh=mesh_of(2, device="cuda"))
    with (
        on_second_rank("triton adamw", "doubled") as triton_calls,
        on_second_rank("fused adamw", fused_fault) as fused_calls,
        warnings_heard() as heard,
    ):
        assert_trains_alike(model, stock.cuda(), lambda m, *at: m(inputs(*at).cuda()).square().mean(), 3, optimizer)
    assert (len(triton_calls), len(fused_calls)) == (1, 1 + 3 * (fused_fault == "none"))  # one is the check's
    assert_told(heard[:1], "triton adamw", "doubled")


def run_with_fault(overrides, fault):
    with on_second_rank("triton adamw", fault), on_second_rank("loss gradient", fault):
        return outcome_of(overrides)


@pytest.mark.one_case_in(2)
def test_the_trainer_says_which_and_why_and_its_losses_stay(saved_models, tmp_path):
    losses = []
    for fault in ("none", "doubled"):
        (folder := tmp_path / fault).mkdir()
        write_records(folder / "train.jsonl")
        further = "train={global_batch: 4, steps: 3, compile: false}", "optimizer.lr=1e-2"
        overrides = settings(saved_models / "qwen3", folder, *further)
        (error, heard), _ = run_on_ranks(2, run_with_fault, device="cuda", overrides=overrides, fault=fault)
        assert error is None
        told = {line.split()[2] for line in heard if "failed on rank 1: its" in line}
        assert told == (set() if fault == "none" else {"triton_adamw", "triton_cross_entropy"})
        losses.append([line["loss"] for line in metrics_of(folder)])
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
