"""A folder that one process builds and every process opens."""

import hashlib
import json
import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from hyper_parallel.errors import DataError

logger = logging.getLogger(__name__)

_VERSION = 2  # Raise it with any change that gives other files for the same input.
_SILENT_WAIT_S = 10


def cache_root(cache_dir: str) -> Path:
    if cache_dir != "auto":
        return Path(cache_dir)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hyper-parallel" / "tokens"


def digest(recipe: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, recipe], sort_keys=True, default=str).encode()).hexdigest()[:32]


def built_once(folder: Path, draft: Path, build: Callable[[Path], None]) -> Path:
    """The first caller has `build` fill `draft`, which may hold earlier work, and the others wait for `folder`."""
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _locked(draft.with_suffix(".lock")):
                if not folder.exists():
                    draft.mkdir(exist_ok=True)
                    build(draft)
                    draft.rename(folder)
    except OSError as error:
        raise DataError(
            f"Cannot write the token cache in {folder.parent}: {error}. Make room, or set data.cache_dir elsewhere."
        ) from error
    return folder


def mapped(path: Path, dtype: type, length: int) -> NDArray[Any]:
    if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise damaged(path)
    if not length:
        return np.empty(0, dtype)
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.madvise(mmap.MADV_RANDOM)  # or each shuffled row would read megabytes around it
    return np.frombuffer(content, dtype)


def read_summary(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        raise damaged(path) from None


def write_summary(path: Path, summary: Any) -> None:
    with path.open("w") as file:
        json.dump(summary, file)
        sync([file])


def damaged(path: Path) -> DataError:
    return DataError(f"{path} in the token cache is damaged. Delete {path.parent}, and it will be built again.")


def sync(files: Iterable[IO[Any]]) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=_SILENT_WAIT_S)
    except Timeout:
        logger.info("Waiting for the process that is building the token cache in %s.", path.parent)
        lock.acquire(poll_interval=1)
    try:
        yield
    finally:
        lock.release()
