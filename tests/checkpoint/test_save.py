"""Saving in the background, and what happens when that or the disk goes wrong."""

import json
import os
import shutil
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hyper_parallel import forward_backward
from hyper_parallel.checkpoint import save
from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.manifest import Manifest
from hyper_parallel.checkpoint.restore import restore_optimizer
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.checkpoint.saved import open_checkpoint
from hyper_parallel.checkpoint.series import Series
from hyper_parallel.core.dtensor.layout import assemble
from hyper_parallel.core.optimizer.elementwise import AdamW
from hyper_parallel.errors import CheckpointError, DamagedCheckpointError, RunError
from tests.support.models import uneven_rows
from tests.support.ranks import on_ranks, run_on_ranks
from tests.support.steps import blueprint_of, own_micro_batches


class Trainee:
    def __init__(self, path, checkpoint=None):
        blueprint = blueprint_of(path)
        blueprint.model.model.norm.weight.requires_grad_(False)
        self.model = blueprint.build(checkpoint)
        self.optimizer = AdamW({name: p for name, p in self.model.named_parameters() if p.requires_grad}, 0.1)
        self.saver = Saver(self.model, Description(blueprint.source))

    def step(self, number):
        """It leaves the gradients in place, and one parameter never has any."""
        self.model.zero_grad()
        forward_backward(self.model, own_micro_batches(self.model, uneven_rows(number)[:2]))
        self.model.model.layers[0].mlp.up_proj.weight.grad = None
        self.optimizer.step(0.01)

    def save(self, folder, step, **state):
        self.saver.save(folder / f"step-{step}", step, self.optimizer.state, state)

    def weights(self):
        return {name: assemble(param).tolist() for name, param in self.model.named_parameters()}


@on_ranks(2)
def test_frozen_unused_and_uncleared_parameters_resume_as_they_were(saved_models, tmp_path):
    unbroken = Trainee(saved_models / "llama")
    unbroken.step(1)
    unbroken.save(tmp_path, 1)
    unbroken.saver.wait()
    checkpoint = open_checkpoint(tmp_path / "step-1", dist.group.WORLD)
    resumed = Trainee(saved_models / "llama", checkpoint)
    restore_optimizer(checkpoint, resumed.optimizer.params, resumed.optimizer.state_of)
    assert resumed.optimizer.state.keys() == unbroken.optimizer.state.keys() < resumed.optimizer.params.keys()
    for each in (unbroken, resumed):
        each.step(2)
    assert resumed.weights() == unbroken.weights()


@on_ranks(2)
def test_a_slow_save_holds_its_own_step_while_training_goes_on(saved_models, tmp_path):
    trainee, may_write, write, expected = Trainee(saved_models / "llama"), threading.Event(), save._write_parts, {}

    def slow_write(*arguments):
        assert may_write.wait(60)
        may_write.clear()
        return write(*arguments)

    with mock.patch.object(save, "_write_parts", slow_write):
        for step in (1, 2, 3):
            expected[step], position = trainee.weights(), {"row": step}
            trainee.save(tmp_path, step, position=position)
            trainee.step(step)
            position["row"] += 1
            assert not (tmp_path / f"step-{step}").exists()
            may_write.set()
        trainee.saver.wait()
    for step, weights in expected.items():
        checkpoint = open_checkpoint(tmp_path / f"step-{step}")
        assert {name: tensor.whole().tolist() for name, tensor in checkpoint.tensors("weights").items()} == weights
        assert checkpoint.manifest.state == {"position": {"row": step}}


@pytest.mark.parametrize(("rank", "broken"), [(1, "os.fsync"), (0, "pathlib.Path.rename")])
@on_ranks(2)
def test_a_failed_write_raises_on_every_rank_and_leaves_the_earlier_checkpoint(rank, broken, saved_models, tmp_path):
    trainee, afterwards = Trainee(saved_models / "llama"), mock.Mock()
    trainee.save(tmp_path, 1)
    trainee.saver.wait()
    full_disk = mock.patch(broken, side_effect=OSError(28, "No space left"))
    with full_disk if dist.get_rank() == rank else nullcontext():
        trainee.saver.save(tmp_path / "step-2", 2, {}, {}, afterwards)
        with pytest.raises(RunError, match=r"step-2 could not be written.*No space left"):
            trainee.saver.wait()
    assert ([path.name for path in tmp_path.iterdir()], afterwards.called) == (["step-1"], False)
    assert Series(tmp_path).open_newest(dist.group.WORLD).manifest.step == 1


def save_twice(path, folder):
    trainee = Trainee(path)
    for step in (9, 10):
        trainee.step(step)
        trainee.save(folder, step)
    trainee.saver.wait()


@pytest.fixture(scope="module")
def two_checkpoints(saved_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    run_on_ranks(2, save_twice, path=saved_models / "llama", folder=folder)
    return folder


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 20)])
def test_damage_to_any_file_is_named_and_the_checkpoint_before_is_used(damage, two_checkpoints, tmp_path):
    names = [path.relative_to(two_checkpoints) for path in two_checkpoints.glob("step-10/**/*") if path.is_file()]
    assert len(names) == 10
    for name in names:
        shutil.copytree(two_checkpoints, tmp_path, dirs_exist_ok=True)
        damage(tmp_path / name)
        with pytest.raises(DamagedCheckpointError, match=str(tmp_path / name).removesuffix(".xxh128")):
            open_checkpoint(tmp_path / "step-10")
        assert Series(tmp_path).open_newest().manifest.step == 9
    damage(tmp_path / "step-9/weights-00001.safetensors")
    with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        Series(tmp_path).open_newest()


def test_a_later_format_is_refused_and_not_taken_for_damage(two_checkpoints, tmp_path):
    shutil.copytree(two_checkpoints, tmp_path, dirs_exist_ok=True)
    Manifest.read(tmp_path / "step-10").model_copy(update={"format_version": 2}).write(tmp_path / "step-10")
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        Series(tmp_path).open_newest()


def test_json_and_safetensors_alone_can_read_a_checkpoint(two_checkpoints):
    """As docs/checkpoints.md tells it."""
    folder = two_checkpoints / "step-10"
    manifest = json.loads((folder / "manifest.json").read_text())
    for section, tensors in manifest["tensors"].items():
        for name, stored in tensors.items():
            whole = torch.full(stored["shape"], torch.nan)
            for rank, start, size in manifest["tilings"][stored["tiling"]]:
                box = load_file(folder / f"{section}-{rank:05}.safetensors")[f"{name}@{','.join(map(str, start))}"]
                whole[tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))] = box
            assert torch.equal(whole, open_checkpoint(folder).tensors(section)[name].whole().float())


def test_pruning_goes_by_number_and_spares_milestones(tmp_path):
    series = Series(tmp_path)
    for name in (*(f"step-{step}" for step in (2, 4, 5, 8, 9, 10, 11)), "step-3-mine"):
        (tmp_path / name).mkdir()
    series.prune(keep=2, keep_every=4, spared=[tmp_path / "step-5"])
    assert series.steps() == [11, 10, 8, 5, 4]
    assert len(list(tmp_path.iterdir())) == 6
