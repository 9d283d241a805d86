"""All that a release offered to programs is still there. `released/pin.py` wrote it down."""

from importlib import import_module

import pytest

import hyper_parallel
from hyper_parallel import errors
from hyper_parallel.core.fully_shard import utils
from hyper_parallel.released import MOVED, NAMES
from tests.released import cases, surface
from tests.released.cases import pinned


def test_names_and_their_signatures_stay(release):
    assert list(surface.lost_names(pinned(release, "names"))) == []


def test_modules_keep_their_paths_and_what_still_exists_of_them(release):
    assert list(surface.lost_paths(pinned(release, "paths"))) == []


def test_a_path_that_goes_is_noticed():
    released = {"hyper_parallel.gone": [], "hyper_parallel.errors": ["parallelize", "deleted_everywhere"]}
    assert list(surface.lost_paths(released)) == ["hyper_parallel.gone", "hyper_parallel.errors:parallelize"]


def test_old_names_are_the_new_things():
    from hyper_parallel.models.batch import MicroBatch

    from hyper_parallel.batch.batch import Batch

    assert MicroBatch is Batch
    assert import_module("hyper_parallel.trainer.launch") is import_module("hyper_parallel.launch.launcher")
    assert not {f"hyper_parallel.{old}" for old in MOVED} & surface.modules().keys()
    for module, names in NAMES.items():
        assert all(callable(getattr(import_module(f"hyper_parallel.{module}"), name)) for name in names)


def test_commands_and_flags_stay(release):
    assert list(surface.lost_options(pinned(release, "flags"), surface.flags())) == []


def test_config_keys_keep_their_defaults_and_choices(release):
    assert list(surface.lost_options(pinned(release, "config"), surface.config_keys())) == []


@pytest.mark.parametrize("name", cases.COMMANDS)
def test_a_command_keeps_its_exit_code_and_the_keys_of_its_json(name, release, capfd):
    outcome = cases.outcome_of(cases.COMMANDS[name], release, lambda: capfd.readouterr().out)
    released = pinned(release, "commands")[name]
    assert outcome["exit code"] == released["exit code"]
    assert set(released["keys"]) - set(outcome["keys"]) == set()


def test_every_lazy_export_resolves():
    renamed = {name for name in hyper_parallel.__all__ if getattr(hyper_parallel, name).__name__ != name}
    assert renamed == {"FSDPModule"}


def test_a_name_that_goes_or_changes_is_noticed(release, monkeypatch):
    monkeypatch.delattr(hyper_parallel.HSDPModule, "sharded_state")
    monkeypatch.setattr(hyper_parallel.HSDPModule, "unshard", lambda self: None)
    monkeypatch.setattr(utils, "OffloadPolicy", type("OffloadPolicy", (), {}))
    monkeypatch.setattr(errors.Aborted, "exit_code", 1)
    assert set(surface.lost_names(pinned(release, "names"))) == {
        "hyper_parallel:FSDPModule.sharded_state is gone",
        "hyper_parallel:FSDPModule.unshard no longer takes async_op",
        "hyper_parallel.core.fully_shard.utils:OffloadPolicy is no longer hyper_parallel:OffloadPolicy",
        "hyper_parallel.errors:Aborted.exit_code is no longer 130",
    }


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, c=2, *, d=3, **more: 0, []),
        (lambda a, new=0, b=1, *, c=2: 0, ["takes b in another place"]),
        (lambda a, *, b=1, c=2: 0, ["takes b in another place"]),
        (lambda a, b=0, *, c=2: 0, ["no longer has b=1"]),
        (lambda a, b=1, *, renamed: 0, ["no longer takes c", "now needs renamed"]),
    ],
)
def test_only_a_signature_that_breaks_a_call_is_noticed(function, broken):
    released = surface.parameters_of(lambda a, b=1, *, c=2: 0)
    assert list(surface.broken_calls(released, surface.parameters_of(function))) == broken


def test_an_option_that_goes_or_changes_is_noticed():
    released = {"a.x": {"default": 1}, "a.y": {"choices": [1, 2]}, "a.z": {"choices": [1]}, "a.w": {}}
    now = {"a.x": {"default": 2}, "a.y": {"choices": [1]}, "a.z": {"choices": [1, 2]}, "a.v": {"required": True}}
    assert [each[:3] for each in surface.lost_options(released, now)] == ["a.x", "a.y", "a.w", "a.v"]
