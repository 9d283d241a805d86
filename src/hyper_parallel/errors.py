"""Errors whose message is written for the user: the cause, then the way out."""

from collections.abc import Iterable


class HyperParallelError(Exception):
    """The command line prints these without a traceback, and exits with `exit_code`."""

    exit_code = 1

    def for_user(self) -> str:
        return f"error: {self}"


class InputError(HyperParallelError, ValueError):
    """Something that the user gave us cannot work."""

    exit_code = 2


class ConfigError(InputError):
    """A config key, a strategy or an argument is wrong, or asks for something that is not supported."""


class DataError(InputError):
    """A data source cannot be read, or holds nothing to train on."""


class ModelError(InputError):
    """A model cannot be found, built or loaded."""


class ObjectiveError(ConfigError):
    """An objective breaks the rules of `Objective`, or lacks a field."""


class CheckpointError(InputError):
    """A checkpoint cannot be found, or does not fit what it is opened for."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not what was written."""


class RunError(HyperParallelError, RuntimeError):
    """A run that started well cannot go on."""


class RunStopped(HyperParallelError):
    """A run was asked to stop before its end. The same command goes on with it."""

    exit_code = 75

    def for_user(self) -> str:
        return str(self)


class Aborted(RunStopped):
    """The user would not wait for a save."""

    exit_code = 130


def error_named(kind: str, message: str) -> HyperParallelError:
    """An error of another process, from its class's name."""
    return globals().get(kind, RunError)(message)


def one_of(choices: Iterable[object]) -> str:
    """For the way out: `1, 3 or 9`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
