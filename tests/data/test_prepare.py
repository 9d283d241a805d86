import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hyper_parallel.data import IGNORE, builder, collate
from hyper_parallel.data.cache import cached_folder
from hyper_parallel.errors import ConfigError, DataError

LONG = [{"text": "abcdefg"}, {"prompt": "ab", "completion": "cdefg"}, {"text": "a"}]


@pytest.mark.parametrize(
    ("overlong", "expected", "notes"),
    [
        ("auto", ["<s>abcd", "efg</s>", "<s>abcd"], ["1 of 3 records was split", "1 of 3 records was truncated"]),
        ("split", ["<s>abcd", "efg</s>"] * 2, ["2 of 3 records were split"]),
        ("truncate", ["<s>abcd"] * 2, ["2 of 3 records were truncated"]),
        ("drop", [], ["2 of 3 records were dropped"]),
    ],
)
def test_overlong_records_are_fitted_and_counted(prepare, texts, overlong, expected, notes):
    prepared = prepare(LONG, seq_len=5, overlong=overlong)
    assert texts(prepared.train) == [*expected, "<s>a</s>"]
    assert all(start in note for start, note in zip(notes, prepared.notes, strict=True))


def test_an_overlong_record_can_be_an_error(prepare):
    with pytest.raises(DataError, match=r"line 1: this record has 9 tokens, but data\.seq_len=5"):
        prepare(LONG, seq_len=5, overlong="error")


def test_a_length_that_cuts_off_every_answer_stops_with_the_reason(prepare):
    with pytest.raises(DataError, match=r"no labelled token.*3 were truncated before the answer.*seq_len=8"):
        prepare([{"prompt": "a long question", "completion": "yes"}] * 3, seq_len=8)


def test_records_without_labels_keep_their_place(prepare):
    records = [{"input_ids": [1, 2], "labels": [-100, -100]}, {"input_ids": [3, 4]}, {"input_ids": [5]}]
    prepared = prepare(records)
    assert [row.input_ids.tolist() for row in prepared.train] == [[1, 2], [3, 4], [5]]
    assert prepared.notes == ["data.train: 2 of 3 records were left with no labelled token."]
    with pytest.raises(DataError, match="no labelled token"):
        prepare(records[:1])


def test_empty_records_are_dropped_and_counted(prepare, texts):
    prepared = prepare([{"text": " "}, {"text": "a"}, {"input_ids": []}])
    assert texts(prepared.train) == ["<s>a</s>"]
    assert prepared.notes == ["data.train: 2 of 3 records were dropped, being empty."]


def test_training_data_is_required(prepare):
    with pytest.raises(ConfigError, match=r"data\.train is required"):
        prepare()


@pytest.mark.parametrize(("share", "held_out"), [(0.001, 1), (0.25, 5), (0.999, 19)])
def test_a_share_holds_out_whole_records(prepare, share, held_out):
    prepared = prepare([{"input_ids": [index] * 6} for index in range(20)], eval=share, seq_len=4, overlong="split")
    train, evaluation = ({int(row.input_ids[0]) for row in rows} for rows in (prepared.train, prepared.eval))
    assert (len(evaluation), train & evaluation, train | evaluation) == (held_out, set(), set(range(20)))


def test_the_seed_chooses_the_held_out_records(tmp_path, prepare, texts):
    (tmp_path / "a.csv").write_text("\n".join(["text", *map(str, range(40))]))
    first, again, other = (texts(prepare(train=tmp_path / "a.csv", eval=0.2, seed=seed).eval) for seed in (1, 1, 2))
    assert first == again != other


def test_a_single_record_cannot_be_shared(prepare):
    with pytest.raises(DataError, match="has only one"):
        prepare([{"text": "a"}], eval=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_document_whole_apart_and_once(prepare, monkeypatch, seed):
    monkeypatch.setattr(builder, "WINDOW_ROWS", 40)
    rng = random.Random(seed)
    seq_len = rng.randint(30, 100)
    records = [[index] * min(seq_len, 1 + int(rng.expovariate(4 / seq_len))) for index in range(600)]
    rows = prepare([{"input_ids": ids} for ids in records], packing=True, seq_len=seq_len).train

    documents = []
    for row in rows:
        assert len(row) <= seq_len
        starts = np.flatnonzero(row.position_ids == 0)[1:]
        for ids, labels, positions in zip(
            *(np.split(column, starts) for column in (row.input_ids, row.shift_labels, row.position_ids)), strict=True
        ):
            assert labels.tolist() == [*ids[1:], IGNORE]
            assert positions.tolist() == list(range(len(ids)))
            documents.append(ids.tolist())
    assert sorted(documents) == records
    assert rows.tokens / (len(rows) * seq_len) > 0.95


def test_collate_pads_on_the_right(prepare):
    records = [{"input_ids": ids} for ids in ([1, 2, 3, 4, 5, 6], [7, 8], [9, 10])]
    batch = collate(list(prepare(records, packing=True, seq_len=6).train))
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 0, 0]],
        "shift_labels": [[2, 3, 4, 5, 6, -100], [8, -100, 10, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 3]],
        "attention_mask": [[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]],
    }


def test_the_cache_is_reused_until_an_input_changes(tmp_path, prepare, texts, tokenizer, monkeypatch, capfd):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "a.txt"

    def entries_after(**settings):
        prepare(train=path, cache_dir="auto", **settings)
        return len(list(tmp_path.glob("hyper-parallel/tokens/*/notes.json")))

    path.write_text("one")
    assert [entries_after(), entries_after(shuffle=False, seed=5), entries_after(seq_len=3)] == [1, 1, 2]
    tokenizer.add_tokens(["ne"])
    assert entries_after() == 3
    tokenizer.chat_template = "{{ messages }}"
    assert entries_after() == 4
    path.write_text("two")
    assert texts(prepare(train=path, cache_dir="auto").train) == ["<s>two</s>"]
    assert capfd.readouterr().out == ""


def test_one_caller_builds_and_the_others_see_only_the_finished_cache(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "rows").write_text("done")

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: (cached_folder(str(tmp_path), {}, build) / "rows").read_text(), range(4)))
    assert (seen, len(builds)) == (["done"] * 4, 1)


def test_a_failed_build_leaves_nothing_behind(tmp_path, prepare):
    with pytest.raises(DataError):
        prepare([{"text": "a"}, {"text": 1}])
    assert [path for path in (tmp_path / ".cache").iterdir() if path.is_dir()] == []


def test_an_unusable_cache_folder_is_named(tmp_path, prepare):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=r"data\.cache_dir"):
        prepare([{"text": "a"}], cache_dir=tmp_path / "file")
