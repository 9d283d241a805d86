import errno
import fcntl
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from hyper_parallel import disk
from hyper_parallel.data.cache.folders import built_once


def is_free_for_another_process(path):
    def try_it():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
        try:
            os._exit(0 if disk.lock(descriptor, 0) else 1)
        except TimeoutError:
            os._exit(2)

    process = multiprocessing.get_context("fork").Process(target=try_it)
    process.start()
    process.join(60)
    return {0: True, 2: False}[process.exitcode]


def test_a_lock_keeps_others_out_until_it_is_closed(tmp_path):
    with (tmp_path / "lock").open("a") as file, disk.opened(tmp_path) as folder:
        assert disk.lock(file.fileno()) and disk.lock(folder)
        assert not is_free_for_another_process(tmp_path / "lock") and not is_free_for_another_process(tmp_path)
    assert is_free_for_another_process(tmp_path / "lock") and is_free_for_another_process(tmp_path)


def test_without_locks_each_builds_a_cache_of_its_own_and_one_is_kept(tmp_path):
    both = threading.Barrier(2)

    def build(folder):
        (folder / "rows").write_text("done")
        both.wait(60)

    def read(_):
        return (built_once(tmp_path / "a", tmp_path / "a.partial", build) / "rows").read_text()

    with (
        mock.patch.object(fcntl, "lockf", side_effect=OSError(errno.ENOSYS, "no locks")),
        mock.patch("hyper_parallel.data.cache.folders._turns", mock.MagicMock()),  # as if they were processes
        ThreadPoolExecutor(2) as pool,
    ):
        assert list(pool.map(read, range(2))) == ["done"] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "a.lock"]


def test_a_failed_write_leaves_the_old_text_and_no_draft(tmp_path):
    disk.replace_text(tmp_path / "a", "old")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "full")), pytest.raises(OSError, match="full"):
        disk.replace_text(tmp_path / "a", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}
