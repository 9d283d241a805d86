"""Folders that appear and vanish whole, also when the process is killed or the power fails."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def published(folder: Path) -> Iterator[Path]:
    """A draft to fill, which then takes the place of `folder`."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        sync_tree(draft)
        publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, folder: Path) -> None:
    """The draft's files must be on disk already."""
    sync(draft)
    replaced = _hidden(folder)
    draft.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def delete(folder: Path) -> None:
    shutil.rmtree(_hidden(folder), ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _hidden(folder: Path) -> Path:
    hidden = folder.with_name(f".{folder.name}.deleted")
    if folder.exists():
        shutil.rmtree(hidden, ignore_errors=True)
        folder.rename(hidden)
    return hidden
