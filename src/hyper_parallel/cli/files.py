"""Writing the file that an option names."""

from pathlib import Path

from hyper_parallel.disk import replace_text
from hyper_parallel.errors import RunError


def write_output(option: str, path: Path, text: str) -> None:
    """It may be the config that was read, so a failure leaves what it held."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
        else:
            replace_text(path.resolve(), text)
    except OSError as error:
        raise RunError(f"{option} {path} could not be written: {error.strerror}. Make room, or name another.") from None
