import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from hyper_parallel.data import collate, differences
from hyper_parallel.data.cache import sealed
from hyper_parallel.data.labelling.labeller import Labeller
from hyper_parallel.data.show import marked_text
from hyper_parallel.errors import ConfigError, DataError
from tests.support.data import chat, evaluation_rows, training_rows
from tests.support.runs import write_records

FIELDS = {"token_fields": ("gain", "odd"), "document_fields": ("id", "reward")}
HUGE = 2**62 + 1


def record(number):
    """Its fields can be told from its tokens."""
    ids = [100 * number + place for place in range(2 + number % 7)]
    fields = {"gain": [each / 4 for each in ids], "odd": [each % 2 == 1 for each in ids]}
    return {"input_ids": ids, **fields, "id": HUGE + number, "reward": number / 2}


def check(rows):
    batch = collate(rows)
    ids, is_real = batch["input_ids"], batch["attention_mask"].bool()
    numbers = ids[(batch["position_ids"] == 0) & is_real] // 100
    expected = {"gain": ids / 4, "odd": ids % 2 == 1, "id": HUGE + numbers, "reward": numbers / 2}
    torch.testing.assert_close({name: batch[name] for name in expected}, expected, rtol=0, atol=0)
    assert batch["id"].tolist() == [HUGE + number for number in numbers.tolist()]


@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
def test_fields_stay_with_their_tokens(tmp_path, prepare, small_windows, streaming, packing, overlong):
    one, other, held_out = (write_records(tmp_path / f"{n}.jsonl", map(record, range(n, 60, 3))) for n in range(3))
    mix = [{"path": one, "weight": 1}, {"path": other, "weight": 2}]
    settings = {"streaming": streaming, "packing": packing, "overlong": overlong, "seq_len": 6}
    prepared = prepare(train=mix, eval=held_out, **settings, **FIELDS)
    steps = prepared.steps(5)
    for _ in range(15):
        check(next(steps).rows)
    check(next(prepared.steps(5, 1, 2, steps.position)).rows)
    check(evaluation_rows(prepared))
    assert not any("not read" in note for note in prepared.notes)


def test_workers_and_a_held_out_share_keep_fields(prepare, small_chunks):
    prepared = prepare(list(map(record, range(40))), eval=0.2, workers=2, packing=True, seq_len=16, **FIELDS)
    check(training_rows(prepared))
    check(evaluation_rows(prepared))


def test_an_interrupted_build_keeps_fields(tmp_path, prepare, small_chunks, monkeypatch):
    path, label, chunks = write_records(tmp_path / "a.jsonl", map(record, range(20))), Labeller.__call__, []

    def interrupted_once(self, chunk):
        chunks.append(chunk)
        if len(chunks) == 8:
            raise KeyboardInterrupt
        return label(self, chunk)

    monkeypatch.setattr(Labeller, "__call__", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        prepare(train=path, **FIELDS)
    check(rows := training_rows(prepare(train=path, **FIELDS)))
    assert len(rows) == 20
    assert chunks[8].end == chunks[7].end


def test_a_damaged_value_is_never_trained_on(tmp_path, prepare, monkeypatch):
    monkeypatch.setattr(sealed, "_MOST_BYTES_CHECKED_AT_ONCE", 0)
    path = write_records(tmp_path / "a.jsonl", [record(1)])
    prepare(train=path, **FIELDS)
    (file,) = (tmp_path / ".cache").glob("*/fields")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(DataError, match="fields in the token cache is damaged"):
        training_rows(prepare(train=path, **FIELDS))


def test_text_and_chats_take_one_number_or_a_list(prepare, tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    records = [{"text": "a", "w": 2}, {"text": "a", "w": [3, 4, 5]}, {"messages": chat("a", "b"), "w": [6, 7, 8, 9]}]
    batch = collate(training_rows(prepare(records, token_fields=["w"], train_on="all")))
    assert batch["w"].tolist() == [[2, 2, 2, 0], [3, 4, 5, 0], [6, 7, 8, 9]]


def test_what_an_attention_mask_hides_loses_its_values_too(prepare):
    records = [{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "w": [1, 2, 3, 4]}]
    assert collate(training_rows(prepare(records, token_fields=["w"])))["w"].tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([True, False], torch.bool), ([True, 2], torch.int64), ([1, 0.5], torch.float32), ([1.0, 2], torch.float32)],
)
def test_a_field_has_the_widest_type_of_all_sources(tmp_path, prepare, values, dtype):
    train, held_out = (write_records(tmp_path / f"{n}.jsonl", [{"text": "a", "x": values[n]}]) for n in range(2))
    for streaming in (False, True):
        prepared = prepare(train=train, eval=held_out, streaming=streaming, document_fields=["x"])
        found = [collate(rows)["x"] for rows in (next(prepared.steps(1)).rows, evaluation_rows(prepared))]
        assert [(each.dtype, each.item()) for each in found] == [(dtype, value) for value in values]


def test_a_late_fraction_makes_a_cached_field_float_and_stops_a_stream(prepare, small_windows):
    records = [{"text": "abc", "x": value} for value in [1] * 30 + [2.0] + [1] * 30 + [0.5]]
    assert collate(training_rows(prepare(records, document_fields=["x"]))[:1])["x"].dtype == torch.float32
    steps = prepare(records, document_fields=["x"], streaming=True, shuffle=False, seq_len=5).steps(40)
    found = collate(next(steps).rows)["x"]
    assert (found.dtype, found[30]) == (torch.int64, 2)
    with pytest.raises(DataError, match=r"line 62: `x` is 0\.5, but the stream began with only whole.*as in 1\.0"):
        next(steps)


def test_tables_give_the_same_fields(tmp_path, prepare):
    records = list(map(record, range(5)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:  # in Python's spelling, as pandas writes it
        csv.writer(file).writerows([list(records[0]), *(each.values() for each in records)])
    descriptions = [prepare(train=tmp_path / name, **FIELDS).description for name in ("a.parquet", "a.csv")]
    assert descriptions == [prepare(records, **FIELDS).description] * 2


def test_numbers_as_people_type_them(tmp_path, prepare):
    (tmp_path / "a.csv").write_text("text,Score\na,.5\na,+1\na, 007 \na,2.5E-1\na,TRUE\na,-3.\n")
    source = {"path": tmp_path / "a.csv", "columns": {"Reward": "score"}}
    rows = training_rows(prepare(train=source, document_fields=["Reward"]))
    assert collate(rows)["Reward"].tolist() == [0.5, 1, 7, 0.25, 1, -3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "the objective takes `reward`, which is missing, null or NaN"),
        ({"reward": float("nan")}, "the objective takes `reward`"),
        ({"reward": "0,5"}, "`reward` should hold numbers.*'0,5'"),
        ({"reward": ""}, "`reward` should hold numbers"),
        ({"reward": float("inf")}, "`reward` holds inf"),
        ({"reward": 1e39}, "`reward` holds 1e\\+39, which is not a finite number in fp32"),
        ({"reward": [1]}, "`reward` is one of the objective's document_fields"),
        ({"id": 2**63}, "`id` holds a whole number that does not fit"),
        ({"gain": [1, None]}, "`gain` should hold numbers.*None"),
        ({"gain": [1, float("nan")]}, "`gain` holds nan"),
        ({"gain": [[1], [2]]}, "`gain` should hold numbers"),
        ({"gain": [1, 2, 3]}, "`gain` has 3 entries for 2 input_ids"),
        ({"gain": 1}, "`gain` is a single number for 2 input_ids"),
        ({"input_ids": None, "text": "abc"}, "`gain` has 2 entries for 5 tokens"),
    ],
)
def test_a_wrong_value_is_named(prepare, changes, message):
    with pytest.raises(DataError, match=rf"records-0\.jsonl, line 2: {message}"):
        prepare([record(1), record(0) | changes], **FIELDS)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("weight", [0.5, 0], "document_fields"),
        ("label", [0, 1], "document_fields"),
        ("loss_mask", [[0, 1, 1, 1]] * 2, "token_fields"),
    ],
)
def test_a_field_that_is_refused_may_be_the_objectives(prepare, name, values, kind):
    records = [{"prompt": "a", "completion": "b", name: value} for value in values]
    with pytest.raises(DataError, match=f"An objective can take it as one of its .*{kind}"):
        prepare(records)
    assert collate(training_rows(prepare(records, **{kind: [name]})))[name].tolist() == values


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token_fields": "gain"}, "tuples of names"),
        ({"token_fields": ["labels"]}, "labels is an input of the model"),
        ({"token_fields": ["id"], "document_fields": ["id"]}, "id is in both"),
        ({"document_fields": ["id"], "ignore_fields": ["ID"]}, "'ID', which the objective takes"),
        ({"eval": {"path": "b.jsonl", "columns": {"question": "prompt"}}}, "b.jsonl have the key 'question'"),
    ],
)
def test_wrong_names_are_refused(prepare, settings, message):
    with pytest.raises(ConfigError, match=message):
        prepare([record(1)], **settings)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_resume_notices_other_fields_and_other_values(tmp_path, prepare, streaming):
    def description(reward, **fields):
        path.write_text(json.dumps({"text": "a", "reward": reward, "twin": reward}))
        return prepare(train=path, streaming=streaming, **fields).description

    path = tmp_path / "a.jsonl"
    first = description(1, document_fields=["reward"])
    assert not differences(first, description(1, document_fields=["reward"]))
    assert differences(first, description(2, document_fields=["reward"]))
    for fields in ({}, {"document_fields": ["twin"]}, {"token_fields": ["reward"]}):
        assert differences(first, description(1, **fields))


def test_shown_rows_have_their_fields(prepare):
    records = [{"input_ids": [1, 2], "w": [0.1, 2], "id": 7}, {"input_ids": [3], "w": [4], "id": 8}]
    (row,) = training_rows(prepare(records, packing=True, token_fields=["w"], document_fields=["id"]))
    assert marked_text(row, None) == "1⟦ 2⟧\n--- id: 7\n--- w: 0.1 2.0\n--- next document ---\n3\n--- id: 8\n--- w: 4.0"
