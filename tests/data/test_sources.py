import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from hyper_parallel.data import formats
from hyper_parallel.errors import DataError

# Text that type inference or careless splitting would alter.
TEXTS = ["2024-01-01", "007", "1.10", "NA", "null", ' café, "x";\n\ty\u2028 ']
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
ROWS = [f"<s>{text}</s>" for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "Text"), *enumerate(TEXTS)])
    return text.getvalue()


FILES = {
    "plain.jsonl": LINES.encode(),
    "windows.jsonl": ("\n" + LINES).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "misnamed.txt": LINES.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "données [1].json": json.dumps(RECORDS).encode(),
    "commas.csv": table(",").encode("utf-8-sig"),
    "semicolons.csv": table(";").encode(),
    "tabs.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_file_gives_the_same_text(tmp_path, prepare, texts, monkeypatch, name):
    monkeypatch.setattr(formats, "_BLOCK_CHARACTERS", 7)
    (tmp_path / name).write_bytes(FILES[name])
    assert texts(prepare(train=tmp_path / name).train) == ROWS


@pytest.mark.parametrize(("header", "expected"), [("prompt,completion", "a b"), ("prompt, completion", "ab")])
def test_the_header_shows_whether_a_space_after_a_comma_is_text(tmp_path, prepare, texts, header, expected):
    (tmp_path / "a.csv").write_text(f"{header}\na, b\n")
    assert texts(prepare(train=tmp_path / "a.csv").train) == [f"<s>{expected}</s>"]


def test_the_nulls_that_parquet_fills_in_are_ignored(tmp_path, prepare, texts, tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    messages = [{"role": "user", "content": "a", "tool_calls": None}, {"role": "assistant", "content": "b"}]
    records = [{"text": "007", "messages": None}, {"text": None, "messages": messages}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert texts(prepare(train=tmp_path / "a.parquet").train) == ["<s>007</s>", "a</s>b</s>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n',
            "a.jsonl, line 3: this record is not valid JSON",
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: this record is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: `text` is not valid Unicode"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
        ("a.json", b'[{"text": "a"},\n', "cut short"),
        ("a.json", b'["a"]', "a record is an object"),
        ("a.jsonl", b"\n", "holds no records"),
        ("a.csv", b'text\n"a\nb"\nc, d\n', "line 4: 2 cells"),
        ("a.csv", b'text\n"a\nb\n', "line 2: unexpected end of data"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Cannot read"),
        ("a.parquet", b"text", "Cannot read"),
        ("a.txt", b"a\0b\0", "not UTF-8 text"),
        ("a.xyz", b"text", "Cannot tell the format"),
    ],
)
def test_a_broken_file_is_named(tmp_path, prepare, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        prepare(train=tmp_path / name)


def test_a_text_file_is_one_text_however_long(tmp_path, prepare, texts):
    book = "".join(f"Paragraph {number}\ngoes on.\n\n" for number in range(100))
    (tmp_path / "book.txt").write_text(book, newline="\r\n")
    assert "".join(texts(prepare(train=tmp_path / "book.txt", seq_len=16).train)) == f"<s>{book}</s>"
    held = prepare(train=tmp_path / "book.txt", seq_len=16, eval=0.2)
    assert held.train.tokens + held.eval.tokens == len(book) + 2


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set" / "more").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "more/c.txt", ".hidden.txt", "README.md"):
        (tmp_path / "set" / name).write_text(name)
    return tmp_path / "set"


def test_folders_globs_and_lists_are_read_in_order(folder, prepare, texts):
    a, b, c = "<s>a.txt</s>", "<s>b.txt</s>", "<s>more/c.txt</s>"
    assert texts(prepare(train=folder).train) == [a, b, c]
    assert texts(prepare(train=[folder / "more", folder / "*.txt"]).train) == [c, a, b]


def test_a_folder_never_mixes_its_test_split_into_training(folder, prepare, texts):
    for name in ("train-0.txt", "test-0.txt"):
        (folder / name).write_text(name)
    with pytest.raises(DataError, match="holds the splits test, train"):
        prepare(train=folder)
    assert texts(prepare(train={"path": folder, "split": "train"}).train) == ["<s>train-0.txt</s>"]


def test_missing_files_and_keys_without_meaning_are_named(folder, prepare):
    for source, message in [
        ("absent.jsonl", r"no data file at absent\.jsonl"),
        (folder / "*.csv", "no data file at"),
        ({"path": folder, "revision": "main"}, "no `revision`"),
        ({"path": folder / "a.txt", "split": "test"}, "no split 'test'"),
        ({"path": folder, "columns": {"text": "body"}}, "`columns` names 'body'"),
    ]:
        with pytest.raises(DataError, match=message):
            prepare(train=source)


def test_columns_choose_and_rename_fields(tmp_path, prepare, texts):
    (tmp_path / "a.csv").write_text("q,a,instruction,output\n1+1=,2,x,y\n")
    source = {"path": tmp_path / "a.csv", "columns": {"prompt": "q", "completion": "a"}}
    assert texts(prepare(train=source).train) == ["<s>1+1=2</s>"]
    assert texts(prepare(train=source | {"columns": {"text": "q"}}).train) == ["<s>1+1=</s>"]


@pytest.fixture
def saved(tmp_path):
    splits = {"train": datasets.Dataset.from_list(RECORDS), "test": datasets.Dataset.from_list([{"text": "t"}])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_data_set_gives_its_train_and_test_splits(saved, prepare, texts):
    prepared = prepare(train=saved, eval=saved)
    assert (texts(prepared.train), texts(prepared.eval)) == (ROWS, ["<s>t</s>"])
    with pytest.raises(DataError, match="Choose from train, test"):
        prepare(train={"path": saved, "split": "dev"})


def test_a_hub_source_passes_its_keys_on(saved, prepare, texts, monkeypatch):
    def load_dataset(path, name, *, split, revision):
        if (path, name, revision) != ("some/set", "en", "v1"):
            raise FileNotFoundError("no such data set")
        return datasets.load_from_disk(saved)[split]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = {"path": "some/set", "name": "en", "split": "test", "revision": "v1"}
    assert texts(prepare(train=source).train) == ["<s>t</s>"]
    with pytest.raises(DataError, match=r"Cannot read other/set.*no such data set"):
        prepare(train="other/set")
