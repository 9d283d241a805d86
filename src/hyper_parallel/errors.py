"""Errors whose message is written for the user: the cause, then the way out."""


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
