"""A bundle's folder, which may hold a user's files too. Nothing here needs torch.

A new bundle is written to a hidden draft inside the folder. One rename makes that the bundle, and its files then
move up one by one. Readers look there first, so after a crash at any point they see all old files or all new ones.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hyper_parallel.codegen.meta import META_FILE, DamagedMetaError, Meta, digest
from hyper_parallel.disk import lock, opened, publish, sync, sync_tree
from hyper_parallel.errors import ConfigError


class BundleFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._draft, self._arriving = self.path / ".codegen.partial", self.path / ".codegen.new"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Against other commands on a folder that exists. File errors in the block become ours."""
        try:
            with ExitStack() as held:
                if self.path.exists():
                    lock(held.enter_context(opened(self.path, os.O_DIRECTORY)))
                yield
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be used as a bundle's folder: {error}") from None

    def read(self, name: str) -> bytes | None:
        return next((path.read_bytes() for path in (self._arriving / name, self.path / name) if path.exists()), None)

    def meta(self) -> Meta | None:
        text = self.read(META_FILE)
        return None if text is None else Meta.from_text(text, self.path / META_FILE)

    def edited(self, meta: Meta) -> list[str]:
        contents = {name: self.read(name) for name in meta.files}
        return [name for name, text in contents.items() if text is not None and digest(text) != meta.files[name]]

    def missing(self, meta: Meta) -> list[str]:
        return [name for name in meta.files if self.read(name) is None]

    def write(self, files: Mapping[str, str]) -> None:
        """`files` has the meta file too."""
        self.settle()
        try:
            self._draft.mkdir()
            for name, text in files.items():
                (self._draft / name).write_bytes(text.encode())
            sync_tree(self._draft)
            publish(self._draft, self._arriving)
        finally:
            self.settle()

    def settle(self) -> None:
        """Finish or undo what an earlier write left."""
        shutil.rmtree(self._draft, ignore_errors=True)
        if not self._arriving.exists():
            return
        if (new := self._arriving / META_FILE).exists() and (old := self.path / META_FILE).exists():
            with suppress(DamagedMetaError):
                earlier, later = (Meta.from_text(path.read_bytes(), path).files for path in (old, new))
                for name in earlier.keys() - later.keys():
                    (self.path / name).unlink(missing_ok=True)
        for path in sorted(self._arriving.iterdir(), key=lambda path: path.name == META_FILE):
            path.replace(self.path / path.name)
        self._arriving.rmdir()
        sync(self.path)

    def clean(self, force: bool = False) -> list[str]:
        """Remove the bundle's files, and the folder if that leaves it empty. Returns their names."""
        with self.locked():
            if (meta := self.meta()) is None:
                return []
            if not force:
                self.refuse_to_lose(self.edited(meta))
            self.settle()
            names = [name for name in (*meta.files, META_FILE) if (self.path / name).exists()]
            for name in names:
                (self.path / name).unlink()
            with suppress(OSError):
                if self.path.resolve() != Path.cwd():
                    self.path.rmdir()
            return names

    def refuse_to_lose(self, names: list[str]) -> None:
        if names:
            raise ConfigError(
                f"{self.path} has changes that codegen did not write, in {', '.join(names)}. "
                "Keep a copy, or choose another --out. With --force they are lost."
            )
