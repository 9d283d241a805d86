"""What a new run is refused for, a stored one is only warned of."""

import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hyper_parallel.auto_parallel import estimate
from hyper_parallel.blueprint import plan_for
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.codegen.bundle import generate
from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.shrink import default_config, shrink_config
from tests.support.logs import warnings_heard
from tests.trainer.test_resume import Job

WHOLE = "Llama4ForConditionalGeneration"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    AutoModelForImageTextToText.from_config(shrink_config(default_config("llama4"))).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_an_export_without_the_sources_tower_is_refused_by_every_command(init, whole, tmp_path):
    job = Job(whole, tmp_path, f"model.init={init}")
    assert f"Only the language model of {WHOLE}" in job.refusal()
    for command in (plan_for, estimate, lambda *given: generate(*given, tmp_path / "bundle")):
        with pytest.raises(ConfigError, match=r"export is a Llama4ForCausalLM.*output\.export=false"):
            command(load_config(None, job.overrides), 1)


def test_the_language_model_is_trained_and_exported_knowingly(whole, tmp_path):
    job = Job(whole, tmp_path, "train.steps=1").run(1, "output.export=false", "output.save_every=1000")
    assert f"not as {WHOLE}" in job.warnings
    with warnings_heard() as heard:
        export_checkpoint(tmp_path / "run", tmp_path / "export")
    assert ["tower, that is left out" in message for message in heard] == [True]
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "export")).__name__ == "Llama4ForCausalLM"
    assert "a new one is refused" in job.run(1).warnings
    assert (tmp_path / "run/model/model.safetensors").exists()
    assert WHOLE in job.refusal("output.resume=never")


def test_the_run_of_another_model_excuses_nothing(whole, saved_models, tmp_path):
    job = Job(saved_models / "llama", tmp_path, "train.steps=1", "output.save_every=1").run(1)
    with pytest.raises(ConfigError, match=WHOLE):
        plan_for(load_config(None, [*job.overrides, f"model.path={whole}"]), 1)


def test_a_finished_run_without_checkpoints_stays_finished(saved_models, tmp_path):
    model = shutil.copytree(saved_models / "llama", tmp_path / "source")
    job = Job(model, tmp_path, "train.steps=1", "output.save_minutes=null").run(1)
    (model / "adapter_config.json").write_text("{}")
    assert "holds a peft adapter" in job.run(1).warnings
    assert "holds a peft adapter" in job.refusal("output.resume=never")
