"""Reading a run config from a file and overrides, and writing it back."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hyper_parallel.config.run import RunConfig
from hyper_parallel.config.values import expand_home
from hyper_parallel.config.yaml_text import format_yaml, parse_override_value, parse_yaml
from hyper_parallel.errors import ConfigError

_MAX_BYTES = 1 << 20
_MAX_KEY_PARTS = 32


def load_config(path: str | Path | None, overrides: Sequence[str] = ()) -> RunConfig:
    """The config in the YAML file `path`, if any, with each `section.key=value` applied in turn."""
    values = {"model": None} | ({} if path is None else _read_file(Path(expand_home(path))))
    for override in overrides:
        _apply_override(values, override)
    config = RunConfig(**values)
    if config.output.dir != "auto":
        return config
    return config.with_values({"output.dir": f"runs/{'run' if path is None else Path(path).stem}"})


def dump_config(config: RunConfig) -> str:
    """YAML with every key, which `load_config` reads back as an equal config."""
    return format_yaml(config.model_dump(mode="json"))


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ConfigError(f"{path} is larger than a config may be, which is 1 MiB. Is it a data file?")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} is not a run config: it should hold sections such as `model:` and `data:`.")
    return values or {}


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    *parents, name = names = key.split(".")
    if not equals or not all(names):
        raise ConfigError(f"{override!r} is not an override. Write section.key=value, such as train.steps=100.")
    if len(names) > _MAX_KEY_PARTS:
        raise ConfigError(f"{key:.60}... is nested more than {_MAX_KEY_PARTS} levels deep.")
    if not text:
        # Most often an unset shell variable, which must not pass for null.
        raise ConfigError(f"{key}= has no value. To unset the key, write {key}=null.")
    for depth, parent in enumerate(parents, start=1):
        inner = values.get(parent)
        if not isinstance(inner, dict | None):
            outer = ".".join(parents[:depth])
            raise ConfigError(f"Cannot set {key}, because {outer} is {inner!r}, not a mapping. Set {outer} as a whole.")
        values[parent] = inner or {}
        values = values[parent]
    values[name] = parse_override_value(text, key)
