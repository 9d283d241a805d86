"""Files kept beside the token cache, for images that cannot be read quickly where they lie."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache.folders import digest, writing_in
from hyper_parallel.disk import lock, publish

_turns = defaultdict[Path, threading.Lock](threading.Lock)  # a file's lock does not keep a process's threads apart


@dataclass(frozen=True)
class KeptFiles:
    folder: Path

    def path(self, identity: Any) -> Path:
        name = digest(identity)
        return self.folder / name[:2] / name

    def keep(self, identity: Any, content: bytes) -> Path:
        if not (path := self.path(identity)).exists():
            self._write(path, lambda draft: draft.write_bytes(content))
        return path

    def made_once(self, identity: Any, write: Callable[[Path], object]) -> Path:
        """For large files: the first to ask writes it, and the others wait."""
        if (path := self.path(identity)).exists():
            return path
        with writing_in(self.folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _turns[path], path.with_suffix(".lock").open("ab") as file:
                lock(file.fileno())
                if not path.exists():
                    self._write(path, write)
        return path

    def _write(self, path: Path, write: Callable[[Path], object]) -> None:
        draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        with writing_in(self.folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                write(draft)
                publish(draft, path, replaces_folder=False)
            finally:
                draft.unlink(missing_ok=True)
