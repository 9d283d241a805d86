"""A generated file with images equals the stock model on each record alone."""

import json

import pytest
import torch.distributed as dist
from torch import nn

from hyper_parallel.cli import main
from hyper_parallel.codegen.bundle import generate
from hyper_parallel.config import load_config
from hyper_parallel.models.structure import left_out
from hyper_parallel.verify.trial import verify
from tests.distributed.test_images import LAYOUTS, assert_step_matches, rows_of
from tests.support.image_steps import folder_of
from tests.support.models import with_long_memory
from tests.support.ranks import on_ranks
from tests.support.steps import blueprint_of
from tests.support.vision import stock_model

TRAINED = ["model.towers=true", "model.freeze=[]"]


def with_bundle_for_text(family, layout, folder):
    """Call on every rank."""
    overrides = [f"parallel={json.dumps(LAYOUTS[layout])}", "train.precision=fp32"]
    if dist.get_rank() == 0:
        generate(load_config(None, [f"model.path={folder_of(family)}", *overrides]), 2, folder)
    dist.barrier()
    return [f"model.generated={folder}", *overrides, *TRAINED]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, layout) for family in ("qwen3_vl", "gemma3") for layout in ("tp", "sp", "ulysses", "ring")),
        *((family, layout) for family in ("mistral3", "llava", "smolvlm") for layout in ("sp", "ring")),
        *((family, layout) for family in ("gemma4", "gemma4_moe") for layout in ("tp", "ulysses")),
        *((family, "ep") for family in ("qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe")),
        ("qwen3_5", "sp"),
        ("qwen3_vl", "pp"),
    ],
)
@on_ranks(2)
@pytest.mark.one_case_in(12)
def test_a_bundle_made_for_text_trains_on_images(family, layout, tmp_path):
    model = blueprint_of(folder_of(family), *with_bundle_for_text(family, layout, tmp_path)).build()
    stock = stock_model(folder_of(family))
    for name in left_out(model):  # for sound
        stock.set_submodule(name, nn.Identity())
    assert_step_matches(with_long_memory(model), with_long_memory(stock), rows_of(family))


@pytest.mark.parametrize(("family", "layout", "shrink"), [("qwen3_vl", "sp", True), ("gemma3", "ring", False)])
@on_ranks(2)
@pytest.mark.one_case_in(2)
def test_verify_checks_a_bundle_with_images(family, layout, shrink, tmp_path):
    overrides = [f"model.path={folder_of(family)}", "data.seq_len=48", *with_bundle_for_text(family, layout, tmp_path)]
    verdict = verify(load_config(None, overrides), shrink)
    assert dist.get_rank() or verdict["ok"], verdict


def test_the_audit_plan_has_the_towers_and_the_keys_for_images_leave_a_bundle_fresh(tmp_path):
    settings = [f"model.path={folder_of('llava')}", "parallel.tp=2", "--out", str(tmp_path)]
    assert main(["codegen", "generate", "estimate.images=1", "model.freeze=[language_model,lm_head]", *settings]) == 0
    planned = json.loads((tmp_path / "codegen_meta.json").read_text())["plan"]["parameters"]
    assert planned["model.multi_modal_projector.linear_1.weight"]["trainable"]
    assert main(["codegen", "check", "model.towers=false", "data.image_pixels=4096", *settings]) == 0
