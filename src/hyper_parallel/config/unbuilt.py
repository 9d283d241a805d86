"""Settings that parse, but ask for something that training cannot do yet."""

from typing import Any, NamedTuple

from hyper_parallel.config.run import RunConfig
from hyper_parallel.config.section import Section
from hyper_parallel.errors import ConfigError


class Unbuilt(NamedTuple):
    key: str
    instead: str
    also_works: tuple[Any, ...] = ()
    """A key's default always works."""


UNBUILT = (Unbuilt("model.generated", "model.generated=null"),)


def refuse_unbuilt(config: RunConfig) -> None:
    """Raise `ConfigError` if the config asks for something that is not supported yet."""
    eval_sources = config.data.eval if isinstance(config.data.eval, tuple) else ()
    refuse_unbuilt_sections(*(section for _, section in config), *config.data.train, *eval_sources)


def refuse_unbuilt_sections(*sections: Section) -> None:
    unbuilt_by_key = {unbuilt.key: unbuilt for unbuilt in UNBUILT}
    messages = [
        f"{section.setting(key)} is not supported yet. Use {unbuilt.instead}."
        for section in sections
        for key, value in section
        if (unbuilt := unbuilt_by_key.get(section.prefix + key))
        and not section.is_default(key)
        and value not in unbuilt.also_works
    ]
    if messages:
        raise ConfigError("\n".join(messages))
