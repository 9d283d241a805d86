"""Errors whose message is written for the user: the cause, then the way out."""

from collections.abc import Iterable


class HyperParallelError(Exception):
    """The command line prints these without a traceback, and exits with `exit_code`."""

    exit_code = 1


class InputError(HyperParallelError, ValueError):
    """Something that the user gave us cannot work."""

    exit_code = 2


class ConfigError(InputError):
    """A config key, a strategy or an argument is wrong, or asks for something that is not supported."""


class DataError(InputError):
    """A data source cannot be read, or holds nothing to train on."""


class ModelError(InputError):
    """A model cannot be found, built or loaded."""


class RunError(HyperParallelError, RuntimeError):
    """A run that started well cannot go on."""


def one_of(choices: Iterable[object]) -> str:
    """For the way out: `1, 3 or 9`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
