"""Users' own classes, which a config names as `package.module:Class`."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from hyper_parallel.errors import ConfigError

is_class_name = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*").fullmatch


def instance_named(name: str, base: type, key: str) -> Any:
    """Made without arguments. Its module may also be in the working folder, as under `python -m`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{key}={name} cannot be imported: {error}. Install its package, or run from the folder that holds it."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}={name} is no subclass of hyper_parallel.{base.__name__}. Make it one.")
    try:
        return found()
    except TypeError as error:
        raise ConfigError(f"{key}={name} cannot be made without arguments: {error}.") from error
