import pytest

from hyper_parallel.config import ModelConfig, load_config, refuse_unbuilt, refuse_unbuilt_sections
from hyper_parallel.config.section import Section
from hyper_parallel.config.unbuilt import UNBUILT
from hyper_parallel.errors import ConfigError


def test_unbuilt_work_parses_and_is_then_refused():
    override = "model.generated=bundle"
    config = load_config(None, ["model.path=tiny", override, "estimate.seq_chunks=4"])
    with pytest.raises(ConfigError, match=f"^{override} is not supported yet. Use [^\n]*$"):
        refuse_unbuilt(config)


def test_a_section_is_checked_alone():
    refuse_unbuilt_sections(ModelConfig(path="tiny"))
    with pytest.raises(ConfigError, match=r"model\.generated=bundle"):
        refuse_unbuilt_sections(ModelConfig(path="tiny", generated="bundle"))


def test_the_table_names_real_keys():
    keys = {section.prefix + key for section in Section.__subclasses__() for key in section.model_fields}
    assert {unbuilt.key for unbuilt in UNBUILT} <= keys
