import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hyper_parallel.data.cache import row_index, tokens
from hyper_parallel.data.cache.folders import built_once
from hyper_parallel.data.labelling.labeller import Labeller
from hyper_parallel.errors import DataError, RunError
from tests.support.data import evaluation_rows, ids_of, training_rows
from tests.support.runs import write_records

RECORDS = [{"prompt": f"{number}+1=", "completion": "x" * (1 + number % 7)} for number in range(120)]


@pytest.fixture
def labelled(monkeypatch, small_chunks):
    """The records that this process has tokenized. It calls `labelled.before` first."""

    class Seen(list):
        def before(self):
            pass

    seen, label = Seen(), Labeller.__call__

    def spy(self, chunk):
        seen.before()
        result = label(self, chunk)
        seen.extend(record for piece in chunk.pieces for record in piece.records)
        return result

    monkeypatch.setattr(Labeller, "__call__", spy)
    return seen


def content_of(prepared):
    rows = training_rows(prepared) + evaluation_rows(prepared)
    return ids_of(rows), [row.shift_labels.tolist() for row in rows], prepared.description, prepared.notes


def test_workers_give_the_same_cache_as_one_process(tmp_path, prepare, labelled, monkeypatch, small_windows, capfd):
    monkeypatch.setattr(row_index, "_DOCUMENTS_PER_WORKER", 10)
    settings = {"train": write_records(tmp_path / "a.jsonl", RECORDS), "packing": True, "seq_len": 12, "eval": 0.1}
    alone = prepare(**settings)
    assert content_of(prepare(**settings, workers=3, cache_dir=tmp_path / "other")) == content_of(alone)
    assert len(labelled) == len(RECORDS)
    assert capfd.readouterr() == ("", "")


def test_a_worker_names_the_first_broken_line(prepare, small_chunks):
    with pytest.raises(DataError, match="line 61: `text` should be text, but is 1"):
        prepare([*RECORDS[:60], {"text": 1}, *RECORDS[:3], {"text": 2}], workers=3)


def test_a_killed_worker_is_an_error_and_not_a_hang(prepare, labelled):
    parent = os.getpid()
    labelled.before = lambda: os.getpid() == parent or os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RunError, match="fewer --workers"):
        prepare(RECORDS, workers=2)


def test_an_interrupted_build_goes_on_where_it_stopped(tmp_path, prepare, labelled):
    def interrupt():
        if len(labelled) > 70:
            labelled.before = lambda: None
            raise KeyboardInterrupt

    path, labelled.before = write_records(tmp_path / "a.jsonl", RECORDS), interrupt
    with pytest.raises(KeyboardInterrupt):
        prepare(train=path, seq_len=9)
    resumed = prepare(train=path, seq_len=9)
    assert [record.fields for record in labelled] == RECORDS
    assert content_of(resumed) == content_of(prepare(train=path, seq_len=9, cache_dir=tmp_path / "other"))


def test_a_killed_build_leaves_no_workers_and_is_finished_by_the_next(tmp_path, prepare, labelled, monkeypatch):
    path, append = write_records(tmp_path / "a.jsonl", RECORDS), tokens._append
    context = multiprocessing.get_context("fork")
    is_half_done = context.Event()

    def append_then_hang(files, chunk, done):
        after = append(files, chunk, done)
        if after.documents > 70:
            tokens.flush(files)  # more is on disk than the journal knows of
            is_half_done.set()
            time.sleep(60)
        return after

    with monkeypatch.context() as patch:
        patch.setattr(tokens, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(tokens, "_append", append_then_hang)
        builder = context.Process(target=lambda: prepare(train=path, workers=2))
        builder.start()
    assert is_half_done.wait(60)
    workers = psutil.Process(builder.pid).children()
    builder.kill()
    builder.join()

    resumed = prepare(train=path)
    assert 45 < len(labelled) < 55
    assert content_of(resumed) == content_of(prepare(train=path, cache_dir=tmp_path / "other"))
    assert len(workers) == 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=2)[1])


def test_mending_a_late_file_keeps_the_work_on_early_ones_unless_they_changed(tmp_path, prepare, labelled, monkeypatch):
    monkeypatch.setattr(tokens, "_SECONDS_BETWEEN_SAVES", 0)
    for folder, first in (("kept", RECORDS[:60]), ("changed", RECORDS[59::-1])):
        (tmp_path / folder).mkdir()
        write_records(tmp_path / folder / "a.jsonl", RECORDS[:60])
        write_records(tmp_path / folder / "b.jsonl", [*RECORDS[:20], {"text": 1}])
        with pytest.raises(DataError, match=r"b\.jsonl, line 21"):
            prepare(train=tmp_path / folder)
        labelled.clear()
        write_records(tmp_path / folder / "b.jsonl", RECORDS[60:])
        if folder == "changed":
            write_records(tmp_path / folder / "a.jsonl", first)
        mended = prepare(train=tmp_path / folder)
        assert len(labelled) == (60 if folder == "kept" else 120)
        assert content_of(mended)[:3] == content_of(prepare(first + RECORDS[60:]))[:3]


def test_only_what_decides_the_tokens_tokenizes_again(tmp_path, prepare, texts, tokenizer, labelled, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = write_records(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "two"}])

    def records_tokenized(train=path, **settings):
        labelled.clear()
        prepare(train=train, cache_dir="auto", **settings)
        return len(labelled)

    assert records_tokenized() == 2
    assert (tmp_path / "hyper-parallel/tokens").is_dir()
    assert records_tokenized(shuffle=False, seed=5, packing=True, eval=0.5) == 0
    other = write_records(tmp_path / "b.jsonl", [{"text": "three"}])
    assert records_tokenized([{"path": other, "weight": 1}, {"path": path, "weight": 2}]) == 1
    assert records_tokenized(seq_len=3) == 2
    tokenizer.add_tokens(["ne"])
    assert records_tokenized() == 2
    tokenizer.chat_template = "{{ messages }}"
    assert records_tokenized() == 2
    write_records(path, [{"text": "six"}, {"text": "two"}])
    assert texts(training_rows(prepare(train=path, cache_dir="auto")))[0] == "<s>six</s>"


def test_one_caller_builds_and_the_others_see_only_the_finished_cache(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "rows").write_text("done")

    def read(_):
        return (built_once(tmp_path / "a", tmp_path / "b.partial", build) / "rows").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert (list(pool.map(read, range(4))), len(builds)) == (["done"] * 4, 1)


def test_a_damaged_entry_is_named(tmp_path, prepare):
    path = write_records(tmp_path / "a.jsonl", RECORDS)
    prepare(train=path)
    (file,) = tmp_path.glob(".cache/*/tokens")
    os.truncate(file, 8)
    with pytest.raises(DataError, match=f"damaged. Delete {file.parent}"):
        prepare(train=path)


def test_an_unusable_cache_folder_is_named(tmp_path, prepare):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=r"data\.cache_dir"):
        prepare([{"text": "a"}], cache_dir=tmp_path / "file")
