"""For programs that check a config with these before they train. Training supports every setting, so all pass."""

from hyper_parallel.config.run import RunConfig
from hyper_parallel.config.section import Section


def refuse_unbuilt(config: RunConfig) -> None:
    return


def refuse_unbuilt_sections(*sections: Section) -> None:
    return
