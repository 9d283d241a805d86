"""A folder that one process builds and every process opens."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from hyper_parallel.errors import DataError


def cached_folder(cache_dir: str, recipe: dict[str, Any], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for this `recipe`. The first caller builds it, and the others wait."""
    root = _user_cache() if cache_dir == "auto" else Path(cache_dir)
    folder = root / hashlib.sha256(json.dumps(recipe, sort_keys=True, default=str).encode()).hexdigest()[:32]
    try:
        if not folder.exists():
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    _build_and_publish(folder, build)
    except OSError as error:
        raise DataError(f"Cannot write the token cache in {root}: {error}. Set data.cache_dir elsewhere.") from error
    return folder


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hyper-parallel" / "tokens"


def _build_and_publish(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a builder that was killed
    partial.mkdir()
    try:
        build(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
