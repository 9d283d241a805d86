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


UNBUILT = (
    Unbuilt("model.generated", "model.generated=null"),
    Unbuilt("data.streaming", "data.streaming=false, which reads from a token cache on disk"),
    Unbuilt("data.<source>.weight", "sources without weights, which are concatenated"),
    Unbuilt("parallel.ep", "parallel.ep=1, and parallel.dp_shard to spread the experts"),
    Unbuilt("parallel.pp", "parallel.pp=1, and parallel.dp_shard to spread the model"),
    Unbuilt("parallel.pp_schedule", "parallel.pp_schedule=1f1b"),
    Unbuilt("parallel.pp_chunks", "parallel.pp_chunks=auto"),
    Unbuilt("parallel.pp_layers", "parallel.pp_layers=auto"),
    Unbuilt("memory.recompute", "memory.recompute=none, and a smaller train.micro_batch to save memory", ("none",)),
    Unbuilt("memory.swap", "memory.swap=none", ("auto",)),
    Unbuilt("memory.offload", "memory.offload=none"),
    Unbuilt("memory.budget_gib", "memory.budget_gib=auto"),
    Unbuilt("train.compile", "train.compile=false", (False,)),
    Unbuilt("train.max_minutes", "train.steps to bound the run"),
    Unbuilt("output.save_every", "output.save_every=null: the model is exported when the run ends"),
    Unbuilt("output.save_minutes", "output.save_minutes=null: the model is exported when the run ends", (None,)),
    Unbuilt("output.keep", "output.keep=2"),
    Unbuilt("output.keep_every", "output.keep_every=null"),
    Unbuilt("output.resume", "output.resume=never, and model.path to start from an exported model", ("never",)),
)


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
