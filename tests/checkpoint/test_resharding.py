"""A checkpoint from any layout restores, bit for bit, on any other."""

import os
import random

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import forward_backward
from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.restore import restore_optimizer
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.checkpoint.saved import Checkpoint, open_checkpoint
from hyper_parallel.checkpoint.snapshot import named_tensors
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.trainer.optimizers import build_optimizers
from tests.support.models import uneven_rows
from tests.support.ranks import run_on_ranks
from tests.support.steps import blueprint_of, own_micro_batches

MODELS = {
    "llama": [],  # tied, and with fewer KV heads than four ranks
    "phi3": ["optimizer.name=muon"],  # fused projections
    "gpt2": ["train.precision=bf16", "model.init=random"],
    "deepseek_v3": [],  # experts, and a persistent buffer
    "qwen2_moe": ["memory.offload=optimizer"],
    "qwen3": ["model.lora={r: 2, modules_to_save: [lm_head]}", "train.precision=bf16-mixed"],
}
HOPS = int(os.environ.get("RESHARDING_HOPS", 4))


def random_layout(rng, family):
    ranks, degrees = rng.choice([1, 2, 3, 4, 4, 4]), dict.fromkeys(["dp_replicate", "dp_shard", "tp", "cp", "pp"], 1)
    for factor in {1: [], 2: [2], 3: [3], 4: [2, 2]}[ranks]:
        axes = ["dp_replicate", "dp_shard"] + ["tp", "cp", "pp"] * (factor == 2)
        unfit = {"pp"} if degrees["pp"] > 1 else set()  # the models have two blocks
        degrees[rng.choice([axis for axis in axes if axis not in unfit])] *= factor
    if family in ("deepseek_v3", "qwen2_moe"):
        degrees["ep"] = max(ep for ep in (1, 2, rng.choice([2, 4])) if degrees["dp_shard"] * degrees["cp"] % ep == 0)
    options = {"zero": rng.randint(1, 3), "transport": rng.choice(["auto", "process_group"])}
    return ranks, [f"parallel.{key}={value}" for key, value in (degrees | options).items()]


def own_boxes(model, optimizers):
    """Every value that this rank holds, with its place in the stock tensor."""
    states = {name: state for optimizer in optimizers for name, state in optimizer.state.items()}
    boxes = []
    for name, tensor in named_tensors(model).items():
        layout = layout_of(tensor)
        for key, values in {"weight": local_of(tensor), **states.get(name, {})}.items():
            if not values.ndim:
                boxes.append(((name, key), (), (), values.item()))
            for box in layout.boxes if values.ndim else ():
                boxes.append(((name, key), layout.shape, box.in_stock, values[box.in_local].tolist()))
    return boxes


def stock_tensors(boxes_by_rank):
    """Put together here, by other code than the checkpoint's. Ranks that hold the same place must agree."""
    tensors = {}
    for key, shape, region, values in (box for boxes in boxes_by_rank for box in boxes):
        whole, values = tensors.setdefault(key, torch.full(shape, torch.nan)), torch.tensor(values).float()
        assert (whole[region].isnan() | (whole[region] == values)).all(), key
        whole[region] = values
    return tensors


def restore_train_and_save(path, overrides, folder, step):
    blueprint = blueprint_of(path, *overrides)
    checkpoint = open_checkpoint(folder / f"step-{step - 1}", dist.group.WORLD) if step > 1 else None
    model = blueprint.build(checkpoint)
    optimizers = build_optimizers(model, blueprint.config.optimizer)
    for optimizer in optimizers if checkpoint else ():
        restore_optimizer(checkpoint, optimizer.params, optimizer.state_of)
    restored = own_boxes(model, optimizers)

    forward_backward(model, own_micro_batches(model, uneven_rows(step)[:2]))
    for optimizer in optimizers:
        optimizer.step(0.01)
    for name, tensor in named_tensors(model).items():
        if "e_score_correction_bias" in name:
            tensor += 0.01
    saver = Saver(model, Description(blueprint.source, blueprint.config.model.lora))
    saver.save(folder / f"step-{step}", step, {k: v for each in optimizers for k, v in each.state.items()}, {})
    saver.wait()
    return restored, own_boxes(model, optimizers)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.one_case_in(6)
def test_weights_and_moments_survive_a_walk_through_random_layouts(family, saved_models, tmp_path):
    rng, saved, layouts = random.Random(family), None, []
    for step in range(1, HOPS + 1):
        ranks, layout = random_layout(rng, family)
        layouts.append(layout)
        arguments = {"path": saved_models / family, "overrides": MODELS[family] + layout, "folder": tmp_path}
        by_rank = run_on_ranks(ranks, restore_train_and_save, step=step, **arguments)
        restored, trained = map(stock_tensors, zip(*by_rank, strict=True))
        if saved:
            assert restored.keys() == saved.keys(), layouts[-2:]
            assert [key for key in saved if not torch.equal(restored[key], saved[key])] == [], layouts[-2:]
        saved = trained
    assert {value.item() for (_, key), value in saved.items() if key == "step"} == {HOPS}
    if family == "qwen3":
        stored = Checkpoint(tmp_path / "step-1").tensors("weights")
        assert all("lora_" in name or "modules_to_save" in name for name in stored)
