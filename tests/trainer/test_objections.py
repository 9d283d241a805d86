"""What a new run is refused for, a stored one is only warned of."""

import shutil
import signal
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hyper_parallel import blueprint
from hyper_parallel.blueprint import plan_for
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.codegen import bundle as bundles
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.build import with_architecture
from hyper_parallel.models.building.shrink import default_config, shrink_config
from tests.support.logs import warnings_heard
from tests.support.published import stored
from tests.support.ranks import run_on_ranks
from tests.trainer.test_resume import Job, run_until

TEXT_PART = "Llama4ForCausalLM"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    AutoModelForImageTextToText.from_config(shrink_config(default_config("llama4"))).save_pretrained(folder)
    return folder


def train_the_language_model_alone(overrides):
    """As the first release did."""
    with mock.patch.object(blueprint, "as_stored", lambda config, *_: with_architecture(config, TEXT_PART)):
        return run_until(overrides, 1, signal.SIGTERM)


def test_a_run_that_was_stored_with_the_language_model_alone_goes_on_so(whole, tmp_path):
    job = Job(whole, tmp_path, "train.steps=2", "output.save_every=1")
    run_on_ranks(1, train_the_language_model_alone, overrides=job.overrides)
    assert "neither trained nor exported" in job.run(1).warnings
    assert job.column("step") == [1, 2]
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")).__name__ == TEXT_PART
    with warnings_heard() as heard:
        export_checkpoint(tmp_path / "run", tmp_path / "export")
    assert ["tower, that is left out" in message for message in heard] == [True]
    job.run(1, "output.resume=never")
    assert stored(tmp_path / "run/model").keys() == stored(whole).keys()


def test_a_bundle_of_the_language_model_alone_stays_fresh_and_trains(whole, tmp_path):
    job, bundle = Job(whole, tmp_path, "train.steps=1"), tmp_path / "bundle"
    with mock.patch.object(bundles, "with_architecture", lambda config, _: with_architecture(config, TEXT_PART)):
        bundles.generate(load_config(None, job.overrides), 1, bundle)
    assert bundles.check(load_config(None, job.overrides), 1, bundle).ok
    assert "neither trained nor exported" in job.run(1, f"model.generated={bundle}").warnings


def test_a_wrapper_with_random_weights_is_exported_with_its_towers(whole, tmp_path):
    Job(whole, tmp_path, "train.steps=1", "model.init=random").run(1)
    assert stored(tmp_path / "run/model").keys() == stored(whole).keys()


def test_the_run_of_another_model_excuses_nothing(saved_models, tmp_path):
    job = Job(saved_models / "llama", tmp_path, "train.steps=1", "output.save_every=1").run(1)
    with pytest.raises(ConfigError, match="vproj"):
        plan_for(load_config(None, [*job.overrides, "model.lora.target_modules=[q_proj,vproj]"]), 1)


def test_a_finished_run_without_checkpoints_stays_finished(saved_models, tmp_path):
    model = shutil.copytree(saved_models / "llama", tmp_path / "source")
    job = Job(model, tmp_path, "train.steps=1", "output.save_minutes=null").run(1)
    (model / "adapter_config.json").write_text("{}")
    assert "holds a peft adapter" in job.run(1).warnings
    assert "holds a peft adapter" in job.refusal("output.resume=never")
