"""Every key of the config says whether it may change when a run resumes."""

import shutil

import pytest

from hyper_parallel.config import RunConfig, load_config
from hyper_parallel.trainer.state.identity import Identity
from tests.checkpoint.test_format_1 import COMMON, FILES
from tests.config_reference import _sections_in
from tests.support.ranks import run_on_ranks
from tests.support.runs import RECORDS, metrics_of, outcome_of, settings, train_with, write_records


def config_of(saved_models, *overrides):
    return load_config(
        None, [f"model.path={saved_models / 'llama'}", "data.train=a.jsonl", "model.lora.r=2", *overrides]
    )


def with_new_key(config, place, value):
    """As a later version would have it, whose author did not think of resuming."""

    def extended(section):
        class Later(type(section)):
            new_key: int = 1

        return Later(**dict(section), new_key=value)

    if place == "model.lora":
        return config.with_values({place: extended(config.model.lora)})
    if place == "data.train[0]":
        return config.with_values({"data.train": (extended(config.data.train[0]),)})
    return config.model_copy(update={place: extended(getattr(config, place))})


def changes(earlier, now):
    return Identity.of(now, {}).changes(Identity.of(earlier, {}).with_newer_keys(now))


def test_every_key_has_one_rule():
    from hyper_parallel.config.on_resume import RULES

    declared = {prefix: sorted(" ".join(rules.values()).split()) for prefix, rules in RULES.items()}
    assert declared == {section.prefix: sorted(section.model_fields) for section in _sections_in(RunConfig)}


@pytest.mark.parametrize("place", [*RunConfig.model_fields, "data.train[0]"])
def test_a_new_key_may_not_change(place, saved_models):
    earlier, now = (Identity.of(with_new_key(config_of(saved_models), place, value), {}) for value in (2, 3))
    assert now.changes(earlier) == [f"{place}.new_key was 2, and is now 3"]


@pytest.mark.parametrize("place", ["model", "train", "data.train[0]"])
def test_a_run_from_before_a_key_had_its_default(place, saved_models):
    earlier = config_of(saved_models)
    assert changes(earlier, with_new_key(earlier, place, 1)) == []
    assert changes(earlier, with_new_key(earlier, place, 2)) == [f"{place}.new_key was 1, and is now 2"]


def test_an_adapter_from_before_a_key_had_its_default(saved_models):
    config = config_of(saved_models)
    earlier = Identity.of(config, {})
    del earlier.model["model.lora"]["dropout"]
    assert Identity.of(config, {}).changes(earlier.with_newer_keys(config)) == []
    config = config_of(saved_models, "model.lora.dropout=0.1")
    assert Identity.of(config, {}).model_changes(earlier.with_newer_keys(config))


def test_free_keys_may_change(saved_models):
    free = ["parallel.tp=2", "memory.recompute=full", "train.micro_batch=2", "output.keep=5", "data.cache_dir=other"]
    assert changes(config_of(saved_models), config_of(saved_models, *free)) == []


def test_a_released_run_on_other_rows_is_told_that_the_version_may_be_the_cause(tmp_path):
    shutil.copytree(FILES / "full/step-2", tmp_path / "run/checkpoints/step-2")
    write_records(tmp_path / "train.jsonl", RECORDS[1:])
    ((error, _),) = run_on_ranks(1, outcome_of, overrides=settings(FILES / "model", tmp_path, *COMMON))
    assert "data.train[0] was" in str(error) and "this version reads or labels" in str(error)


def test_a_released_run_whose_labels_alone_differ_goes_on_at_the_same_row(tmp_path):
    records, tokens = (FILES / "train.jsonl").read_text(), []
    for folder, text in (("same", records), ("relabelled", records.replace("-100, 6]", "3, 6]", 1))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.jsonl").write_text(text)
        overrides = settings(FILES / "model", tmp_path / folder, *COMMON, f"output.resume={FILES / 'full/step-2'}")
        run_on_ranks(1, train_with, overrides=overrides)
        tokens.append([line["tokens"] for line in metrics_of(tmp_path / folder)])
    assert tokens[0] == tokens[1]
