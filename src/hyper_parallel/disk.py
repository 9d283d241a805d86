"""Locks, and files and folders that appear and vanish whole, also when the process is killed or the power fails."""

import errno
import fcntl
import math
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_POLL_S = 0.1


def lock(descriptor: int, patience_s: float = math.inf) -> bool:
    """Keep other processes out until `descriptor` is closed, or this one ends. False if the file system has no locks.

    It raises `TimeoutError` if another holds on for longer than `patience_s`. This is not `filelock`, whose locks
    forked workers may inherit, and whose stand-in on a file system without locks can outlive a killed run.
    """
    # A POSIX lock needs a descriptor that writes, which a folder does not have.
    take = fcntl.flock if stat.S_ISDIR(os.fstat(descriptor).st_mode) else fcntl.lockf
    deadline = time.monotonic() + patience_s
    while True:
        try:
            take(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return False
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_POLL_S)


@contextmanager
def opened(path: Path, flags: int = 0) -> Iterator[int]:
    """A descriptor of a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def published(folder: Path) -> Iterator[Path]:
    """A draft to fill, which then takes the place of `folder`."""
    with _draft(folder) as draft:
        yield draft
        sync_tree(draft)
        publish(draft, folder)


@contextmanager
def published_into(folder: Path, is_outdated: Callable[[str], object]) -> Iterator[Path]:
    """A draft whose files join those of `folder` once all are on disk. `is_outdated` picks, by name, those to go."""
    with _draft(folder / "files") as draft:
        yield draft
        sync_tree(draft)
        names = {path.name for path in draft.iterdir()}
        for name in sorted(names):
            publish(draft / name, folder / name, replaces_folder=False)
        for path in [path for path in folder.iterdir() if is_outdated(path.name) and path.name not in names]:
            path.unlink()


def replace_text(path: Path, text: str) -> None:
    draft = _beside(path, "partial")
    try:
        draft.write_text(text, encoding="utf-8")
        publish(draft, path, replaces_folder=False)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path, replaces_folder: bool = True) -> None:
    """Move a file, or a folder whose files are on disk already, to `path`."""
    sync(draft)
    replaced = _hidden(path) if replaces_folder else None
    draft.rename(path)
    sync(path.parent)
    if replaced:
        shutil.rmtree(replaced, ignore_errors=True)


def delete(folder: Path) -> None:
    shutil.rmtree(_hidden(folder), ignore_errors=True)


def flush(files: Iterable[IO[Any]]) -> None:
    """All the way to the disk."""
    for file in files:
        file.flush()
        os.fsync(file.fileno())


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    with opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    draft = _beside(folder, "partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _hidden(folder: Path) -> Path:
    hidden = _beside(folder, "deleted")
    if folder.exists():
        shutil.rmtree(hidden, ignore_errors=True)
        folder.rename(hidden)
    return hidden


def _beside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")
