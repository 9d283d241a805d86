import pytest

from hyper_parallel.config import MemoryConfig, load_config, refuse_unbuilt, refuse_unbuilt_sections
from hyper_parallel.config.section import Section
from hyper_parallel.config.unbuilt import UNBUILT
from hyper_parallel.errors import ConfigError


@pytest.mark.parametrize("override", ["model.generated=bundle", "memory.budget_gib=10.5"])
def test_unbuilt_work_parses_and_is_then_refused(override):
    config = load_config(None, ["model.path=tiny", override, "estimate.seq_chunks=4"])
    with pytest.raises(ConfigError, match=f"^{override} is not supported yet. Use [^\n]*$"):
        refuse_unbuilt(config)


def test_a_section_is_checked_alone():
    refuse_unbuilt_sections(MemoryConfig(budget_gib="auto"))
    with pytest.raises(ConfigError, match=r"memory\.budget_gib=2"):
        refuse_unbuilt_sections(MemoryConfig(budget_gib=2))


def test_the_table_names_real_keys():
    keys = {section.prefix + key for section in Section.__subclasses__() for key in section.model_fields}
    assert {unbuilt.key for unbuilt in UNBUILT} <= keys
