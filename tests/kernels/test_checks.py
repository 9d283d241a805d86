"""Each fast kernel against its plain twin, on one device."""

import os
from unittest import mock

import pytest
import torch

from hyper_parallel.core.activation_memory import checkpoint_wrapper
from hyper_parallel.core.kernels import USUAL_CASES, attention, check_kernels, twins
from hyper_parallel.core.kernels.attention import FLASH_2, AttentionCase
from hyper_parallel.core.kernels.verdicts import SWITCH, FastKernel
from hyper_parallel.core.products import Groups, WeightGradients
from hyper_parallel.distributed.activations.policies import selective_policy
from hyper_parallel.errors import ConfigError
from hyper_parallel.platform import get_platform
from tests.core.test_documents import dropout_case
from tests.kernels.test_falling_back import assert_step_rounds_as_stock, in_bf16
from tests.support.kernels import FAULTS, SITES, checked_anew, planted, require_triton
from tests.support.logs import warnings_heard
from tests.support.models import tiny_model
from tests.support.parity import assert_rounded_alike
from tests.support.ranks import on_ranks

NAMES = [kernel.name for kernel, _ in USUAL_CASES]
OPTIONAL = {"flash_attention_3", "flash_attention_4"}


@pytest.fixture(autouse=True)
def _triton(request):
    if request.node.get_closest_marker("cuda"):
        require_triton()


def verdict_on(name):
    kernel, case = USUAL_CASES[NAMES.index(name)]
    return check_kernels((), [(kernel, case._replace(width=16) if isinstance(case, AttentionCase) else case)])[0]


def test_no_kernel_is_left_out_of_the_list_or_of_the_planted_faults():
    defined = {each.name for home in (attention, twins) for each in vars(home).values() if isinstance(each, FastKernel)}
    assert sorted(NAMES) == sorted(defined) == sorted({site.kernel for site in SITES.values()} | OPTIONAL)


@on_ranks(1)
def test_on_the_cpu_all_are_unavailable():
    assert [(each.name, each.outcome, each.ok) for each in check_kernels()] == [(n, "unavailable", True) for n in NAMES]


@pytest.mark.parametrize(("width", "is_grouped"), [(12, False), (16, True)])
@on_ranks(1)
def test_experts_loop_where_the_grouped_product_refuses_their_width(width, is_grouped):
    stock = tiny_model("qwen3_moe", num_experts_per_tok=4, moe_intermediate_size=width)
    stock.set_experts_implementation("grouped_mm")
    model = in_bf16(stock)
    stock.set_experts_implementation("eager")
    with planted("grouped", "none") as calls:
        assert_step_rounds_as_stock(model, stock)
    assert bool(calls) == is_grouped


def test_a_misspelt_name_is_refused(monkeypatch):
    monkeypatch.setenv(SWITCH, "triton_adamw,flash")
    with pytest.raises(ConfigError, match=r"names 'flash', which is no kernel.*flash_attention_2"):
        check_kernels()


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_every_kernel_matches_its_twin_and_no_random_number_is_drawn():
    before, with_dropout = (
        get_platform().random_state(),
        (FLASH_2, AttentionCase(torch.float16, 64, 3, has_dropout=True)),
    )
    with checked_anew(*NAMES), torch.inference_mode(), torch.autocast("cuda"):
        verdicts = check_kernels((), [*USUAL_CASES, with_dropout])
    may_lack = OPTIONAL if torch.cuda.get_device_capability()[0] in (9, 10) else {*OPTIONAL, "grouped_mm"}
    assert [
        str(each) for each in verdicts if each.outcome != "passed" and not (each.ok and each.name in may_lack)
    ] == []
    assert all(map(torch.equal, before, get_platform().random_state()))


@pytest.mark.cuda
@pytest.mark.parametrize("site", SITES)
@on_ranks(1, device="cuda")
def test_a_faulty_kernel_is_rejected_with_its_reason(site):
    for fault in FAULTS.keys() - {"none", "doubled"}:
        with planted(site, fault), warnings_heard() as heard:
            verdict = verdict_on(SITES[site].kernel)
        if verdict.outcome == "unavailable":
            return
        assert verdict.outcome == "failed", fault
        assert ("RuntimeError: no kernel image is available" if fault == "raises" else "is off by") in verdict.reason
        assert heard == [f"The kernel {verdict}. This rank falls back to a slower one."]


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_a_disabled_kernel_is_never_launched():
    with planted("triton adamw", "raises") as calls, mock.patch.dict(os.environ, {SWITCH: "chunk_cat, triton_adamw"}):
        verdict = verdict_on("triton_adamw")
        assert (verdict.outcome, verdict.ok, calls) == ("disabled", True, [])
        assert not twins.TRITON_ADAMW.runs_on(get_platform().device)


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_a_backward_that_drops_other_weights_is_rejected_and_tiles_take_over():
    real = torch.ops.aten._flash_attention_backward

    def with_another_seed(*args, **kwargs):
        return real(*args[:12], (args[12].view(torch.int64) + 1).view(torch.uint64), *args[13:], **kwargs)

    with (
        checked_anew(FLASH_2.name),
        mock.patch("torch.ops.aten._flash_attention_backward", with_another_seed),
        warnings_heard() as heard,
    ):
        assert_rounded_alike(dropout_case("cuda", torch.bfloat16))
    assert len(heard) == 1 and "gradient under dropout is off" in heard[0]


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(2, 16, 16, device="cuda", dtype=torch.bfloat16))

    def forward(self, rows):
        groups = Groups(torch.tensor([3, 5], device="cuda"), [3, 5])
        return WeightGradients().grouped(rows, self.weights, groups).sin()


@pytest.mark.cuda
@on_ranks(1, device="cuda")
def test_a_check_at_first_use_is_hidden_from_selective_recomputation():
    """That hands out the products that it kept in their order, and the check's own would be among them."""
    experts, rows = Experts(), torch.randn(8, 16, device="cuda", dtype=torch.bfloat16)
    (expected,) = torch.autograd.grad(experts(rows).sum(), experts.weights)
    with checked_anew("grouped_mm"):
        (actual,) = torch.autograd.grad(checkpoint_wrapper(experts, selective_policy)(rows).sum(), experts.weights)
    assert actual.equal(expected)
