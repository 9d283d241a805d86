"""A folder that one process builds and every process opens."""

import hashlib
import json
import logging
import os
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hyper_parallel.disk import lock, publish
from hyper_parallel.errors import DataError

logger = logging.getLogger(__name__)

_DIGEST_VERSION = 2  # Saved runs hold digests, so this stays.
_SILENT_WAIT_S = 10
_turns = defaultdict[Path, threading.Lock](threading.Lock)  # a file's lock does not keep a process's threads apart


def cache_root(cache_dir: str) -> Path:
    if cache_dir != "auto":
        return Path(cache_dir)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hyper-parallel" / "tokens"


def digest(recipe: Any) -> str:
    return hashlib.sha256(json.dumps([_DIGEST_VERSION, recipe], sort_keys=True, default=str).encode()).hexdigest()[:32]


def built_once(folder: Path, draft: Path, build: Callable[[Path], None]) -> Path:
    """The first caller has `build` fill `draft`, which may hold earlier work, and the others wait for `folder`."""
    with writing_in(folder.parent):
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _turns[draft], draft.with_suffix(".lock").open("ab") as file:
                if not _wait_for(file, folder.parent):  # without locks each builds its own, and the first is kept
                    draft = draft.with_suffix(f".{uuid.uuid4().hex}.partial")
                if not folder.exists():
                    draft.mkdir(exist_ok=True)
                    build(draft)
                    publish_first(draft, folder)
    return folder


@contextmanager
def writing_in(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write the token cache in {cache}: {error}. Make room, or set data.cache_dir elsewhere."
        ) from error


def _wait_for(file: IO[bytes], cache: Path) -> bool:
    try:
        return lock(file.fileno(), _SILENT_WAIT_S)
    except TimeoutError:
        logger.info("Waiting for the process that is building the token cache in %s.", cache)
        return lock(file.fileno())


def publish_first(draft: Path, folder: Path) -> None:
    """If another process was quicker, its folder stays."""
    try:
        publish(draft, folder, replaces_folder=False)
    except OSError:
        if not folder.exists():
            raise
        shutil.rmtree(draft, ignore_errors=True)
