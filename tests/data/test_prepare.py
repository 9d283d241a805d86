import itertools
import random

import numpy as np
import pytest
import torch

from hyper_parallel.data import IGNORE, collate
from hyper_parallel.data.batching import packing
from hyper_parallel.errors import ConfigError, DataError
from tests.support.data import evaluation_rows, ids_of, training_rows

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
    assert texts(training_rows(prepared)) == [*expected, "<s>a</s>"]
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
    assert [row.input_ids.tolist() for row in training_rows(prepared)] == [[1, 2], [3, 4], [5]]
    assert prepared.notes == ["data.train (records-0.jsonl): 2 of 3 records were left with no labelled token."]
    with pytest.raises(DataError, match="no labelled token"):
        prepare(records[:1])


def test_empty_records_are_dropped_and_counted(prepare, texts):
    prepared = prepare([{"text": " "}, {"text": "a"}, {"input_ids": []}])
    assert texts(training_rows(prepared)) == ["<s>a</s>"]
    assert prepared.notes == ["data.train (records-0.jsonl): 2 of 3 records were dropped, being empty."]


def test_empty_answers_are_counted(prepare):
    (note,) = prepare([{"prompt": "a", "completion": answer} for answer in ("b", "", " ")]).notes
    assert note.endswith("2 of 3 records were dropped, having an empty `completion` or `output`.")


def test_training_data_is_required(prepare):
    with pytest.raises(ConfigError, match=r"data\.train is required"):
        prepare()


@pytest.mark.parametrize(("share", "held_out"), [(0.001, 1), (0.25, 5), (0.999, 19)])
def test_a_share_holds_out_whole_records(prepare, share, held_out):
    prepared = prepare([{"input_ids": [index] * 6} for index in range(20)], eval=share, seq_len=4, overlong="split")
    train, evaluation = (
        {int(row.input_ids[0]) for row in rows} for rows in (training_rows(prepared), evaluation_rows(prepared))
    )
    assert (len(evaluation), train & evaluation, train | evaluation) == (held_out, set(), set(range(20)))


def test_the_seed_chooses_the_held_out_records(tmp_path, prepare, texts):
    (tmp_path / "a.csv").write_text("\n".join(["text", *map(str, range(40))]))
    first, again, other = (
        texts(evaluation_rows(prepare(train=tmp_path / "a.csv", eval=0.2, seed=seed))) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_single_record_cannot_be_shared(prepare):
    with pytest.raises(DataError, match="has only one"):
        prepare([{"text": "a"}], eval=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_document_whole_apart_and_once(prepare, monkeypatch, small_chunks, seed):
    monkeypatch.setattr(packing, "WINDOW_ROWS", 40)
    rng = random.Random(seed)
    seq_len = rng.randint(30, 100)
    records = [[index] * min(seq_len, 1 + int(rng.expovariate(4 / seq_len))) for index in range(600)]
    rows = training_rows(prepare([{"input_ids": ids} for ids in records], packing=True, seq_len=seq_len))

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
    assert sum(map(len, rows)) / (len(rows) * seq_len) > 0.95


def test_collate_pads_on_the_right(prepare):
    records = [{"input_ids": ids} for ids in ([1, 2, 3, 4, 5, 6], [7, 8], [9, 10])]
    batch = collate(list(training_rows(prepare(records, packing=True, seq_len=6))))
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 0, 0]],
        "shift_labels": [[2, 3, 4, 5, 6, -100], [8, -100, 10, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 3]],
        "attention_mask": [[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]],
    }


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_splitting_and_packing_keep_each_token_once_with_its_label(prepare, small_chunks, seed, streaming):
    rng, numbers = random.Random(seed), itertools.count()
    records = [[next(numbers) for _ in range(rng.randint(1, 50))] for _ in range(200)]
    labels = {token: rng.choice([token, IGNORE]) for ids in records[::2] for token in ids}
    labelled = [{"labels": [labels[token] for token in ids]} if ids[0] in labels else {} for ids in records]
    data = prepare(
        [{"input_ids": ids} | extra for ids, extra in zip(records, labelled, strict=True)],
        packing=True,
        seq_len=16,
        overlong="split",
        streaming=streaming,
    )
    rows = next(data.steps(10_000)).rows
    assert sorted(token for ids in ids_of(rows) for token in ids) == list(range(next(numbers)))
    for row in rows:
        is_last = np.append(row.position_ids[1:] == 0, True)
        expected = [
            IGNORE if last else labels.get(token + 1, token + 1)
            for token, last in zip(row.input_ids, is_last, strict=True)
        ]
        assert row.shift_labels.tolist() == expected


@pytest.mark.parametrize(
    ("seq_len", "median", "spread"), [(2048, 400, 0.9), (32768, 3000, 0.9), (2048, 450, 0.15), (512, 140, 0.25)]
)
def test_packing_fills_rows_whether_chats_vary_in_length_or_not(seq_len, median, spread):
    lengths = np.random.default_rng(0).lognormal(np.log(median), spread, 2000).astype(int).clip(10, seq_len)
    rows = packing.pack(lengths.tolist(), seq_len)
    assert sorted(itertools.chain(*rows)) == list(range(2000))
    assert max(lengths[row].sum() for row in rows) <= seq_len
    assert lengths.sum() / (len(rows) * seq_len) > 0.98


def test_each_evaluation_source_is_a_set_of_its_own(tmp_path, prepare, texts):
    for name in ("a/x.txt", "b/x.txt", "b/y.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    sets = prepare([{"text": "t"}], eval=[tmp_path / "a/x.txt", tmp_path / "b/y.txt"]).evaluation
    assert {name: texts(rows) for name, rows in sets.items()} == {
        "x.txt": ["<s>a/x.txt</s>"],
        "y.txt": ["<s>b/y.txt</s>"],
    }
    alike = [str(tmp_path / "a/x.txt"), str(tmp_path / "b/x.txt")]
    assert list(prepare([{"text": "t"}], eval=alike).evaluation) == alike


def test_a_share_is_held_out_of_each_source(tmp_path, prepare):
    for name, count in (("a.csv", 10), ("b.csv", 30), ("c.csv", 1)):
        (tmp_path / name).write_text("text\n" + "x\n" * count)
    prepared = prepare(train=sorted(tmp_path.glob("*.csv")), eval=0.1)
    assert {name: len(rows) for name, rows in prepared.evaluation.items()} == {"a.csv": 1, "b.csv": 3}
    assert "c.csv is too small" in prepared.notes[0]
