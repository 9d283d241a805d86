import pyarrow
import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets, load_from_disk

from hyper_parallel.data import collate, given
from hyper_parallel.errors import ConfigError, DataError
from tests.support.data import evaluation_rows, ids_of, training_rows
from tests.support.runs import write_records

RECORDS = [
    {"text": f"text {n}", "reward": n / 2, "good": n % 3 == 0, "notes": [{"by": "ab"[n % 2]}] if n % 4 else None}
    for n in range(30)
]


@pytest.fixture
def dataset(monkeypatch):
    monkeypatch.setattr(given, "_RECORDS_AT_ONCE", 4)
    return Dataset.from_list(RECORDS)


def test_a_dataset_gives_what_its_file_would(prepare, dataset):
    settings = {"eval": 0.2, "packing": True, "seq_len": 32, "document_fields": ["reward"]}
    found, expected = prepare(dataset=dataset, **settings), prepare(RECORDS, **settings)
    assert found.description == expected.description
    assert ids_of(evaluation_rows(found)) == ids_of(evaluation_rows(expected))


def test_selecting_and_shuffling_are_respected(prepare, dataset, texts):
    for view in (dataset.select(range(3, 9)), dataset.shuffle(seed=1), dataset.filter(lambda each: each["good"])):
        assert texts(training_rows(prepare(dataset=view))) == [f"<s>{text}</s>" for text in view["text"]]


def test_a_format_hides_columns_and_changes_no_value(prepare, dataset):
    rows = training_rows(prepare(dataset=dataset.with_format("torch"), document_fields=["reward"]))
    assert collate(rows)["reward"].tolist() == [each["reward"] for each in RECORDS]
    hidden = dataset.with_format("numpy", columns=["text"])
    with pytest.raises(DataError, match="dataset, record 1: the objective takes `reward`"):
        prepare(dataset=hidden, document_fields=["reward"])
    assert hidden.format["type"] == "numpy"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_is_known_by_its_content(tmp_path, prepare, dataset, streaming):
    dataset.save_to_disk(tmp_path / "saved")
    backwards = Dataset.from_list(RECORDS[::-1])
    copies = [
        load_from_disk(tmp_path / "saved"),
        backwards.select(range(29, -1, -1)),
        concatenate_datasets([dataset.select(range(7)), dataset.select(range(7, 30))]),
    ]
    first = prepare(dataset=dataset, streaming=streaming).description
    assert [prepare(dataset=each, streaming=streaming).description for each in copies] == [first] * 3
    assert len(list(tmp_path.glob(".cache/*/tokens"))) == (not streaming)
    changed = dataset.map(lambda each: {"text": each["text"].replace("29", "92")}, new_fingerprint=dataset._fingerprint)
    assert prepare(dataset=changed, streaming=streaming).description != first


def test_a_streamed_dataset_resumes(prepare, dataset, small_windows):
    steps = prepare(dataset=dataset, streaming=True, seq_len=9).steps(7)
    for _ in range(6):
        resumed = prepare(dataset=dataset, streaming=True, seq_len=9).steps(7, position=steps.position)
        assert ids_of(next(resumed).rows) == ids_of(next(steps).rows)


def test_a_dataset_dict_is_evaluated_on_unless_the_config_says_otherwise(tmp_path, prepare, dataset):
    splits = DatasetDict(train=dataset.select(range(20)), test=dataset.take(3), validation=dataset.skip(25))
    prepared = prepare(dataset=splits)
    assert (len(prepared.training["train"]), len(prepared.evaluation["validation"])) == (20, 5)
    assert "These splits of the DatasetDict are not used: test." in prepared.notes
    prepared = prepare(dataset=splits, eval=0.1)
    assert len(evaluation_rows(prepared)) == 2
    assert "These splits of the DatasetDict are not used: test, validation." in prepared.notes
    prepared = prepare(dataset=splits, eval=["test", write_records(tmp_path / "a.jsonl", RECORDS[:2])])
    assert {name: len(rows) for name, rows in prepared.evaluation.items()} == {"test": 3, "a.jsonl": 2}


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda dataset: dataset.to_iterable_dataset(), "of type IterableDataset"),
        (lambda dataset: dataset.to_list(), "of type list. Use Dataset.from_list"),
        (lambda dataset: dataset.with_transform(dict), "has a transform"),
        (lambda dataset: DatasetDict(test=dataset), "no split 'train', only test"),
        (lambda _: Dataset(pyarrow.table({"text": pyarrow.array(["a"], "string_view")})), "string_view.*Cast or"),
        (lambda dataset: dataset.select([]), "holds no records"),
    ],
)
def test_what_cannot_be_read_is_refused(prepare, dataset, changed, message):
    with pytest.raises(DataError, match=message):
        prepare(dataset=changed(dataset))


def test_a_dataset_beside_data_train_is_refused(prepare, dataset):
    with pytest.raises(ConfigError, match=r"data\.train is set too"):
        prepare(RECORDS, dataset=dataset)
