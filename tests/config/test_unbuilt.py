import pytest

from hyper_parallel.config import Strategy, load_config, refuse_unbuilt, refuse_unbuilt_sections
from hyper_parallel.config.section import Section
from hyper_parallel.config.unbuilt import UNBUILT
from hyper_parallel.errors import ConfigError


@pytest.mark.parametrize(
    "override",
    [
        "parallel.ep=2",
        "parallel.pp_schedule=gpipe",
        "data.streaming=true",
        "memory.recompute=full",
        "memory.budget_gib=10.5",
        "train.compile=true",
        "output.save_every=5",
        "output.resume=runs/old",
    ],
)
def test_unbuilt_work_parses_and_is_then_refused(override):
    config = load_config(None, ["model.path=tiny", override])
    with pytest.raises(ConfigError, match=f"{override} is not supported yet. Use "):
        refuse_unbuilt(config)


def test_defaults_and_off_values_are_never_among_the_refused():
    off = "memory.recompute=none memory.swap=auto train.compile=false output.save_minutes=null output.resume=never"
    config = load_config(None, ["model.path=tiny", *off.split(), "estimate.seq_chunks=4", "parallel.pp=2"])
    with pytest.raises(ConfigError) as error:
        refuse_unbuilt(config)
    assert (
        str(error.value)
        == "parallel.pp=2 is not supported yet. Use parallel.pp=1, and parallel.dp_shard to spread the model."
    )


@pytest.mark.parametrize("key", ["train", "eval"])
def test_source_weights_are_refused(key):
    with pytest.raises(ConfigError, match=r"weight=2\.0 is not supported yet"):
        refuse_unbuilt(load_config(None, ["model.path=tiny", f"data.{key}={{path: a.jsonl, weight: 2}}"]))


def test_a_strategy_is_checked_alone():
    refuse_unbuilt_sections(Strategy(dp_shard=2, dp_replicate=2, zero=1))
    with pytest.raises(ConfigError, match=r"parallel\.ep=2"):
        refuse_unbuilt_sections(Strategy(ep=2))


def test_the_table_names_real_keys():
    keys = {section.prefix + key for section in Section.__subclasses__() for key in section.model_fields}
    assert {unbuilt.key for unbuilt in UNBUILT} <= keys
