"""Records with images, against the stock processor's own `apply_chat_template`."""

import base64
import itertools
import json

import numpy as np
import pytest
import torch

from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data import IGNORE, load_processor, load_tokenizer, prepare_data
from tests.support.data import chat, ids_of, training_rows
from tests.support.vision import picture, save_vlm, stock_inputs

SIZES = {"a.png": (40, 24), "b.png": (24, 56), "c.png": (32, 32)}
IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda family: root / family if (root / family).exists() else save_vlm(family, root / family)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed, (name, size) in enumerate(SIZES.items()):
        picture(seed, *size).save(folder / name)
    return folder


@pytest.fixture
def prepare(vlm, folder):
    numbers = itertools.count()

    def prepare(records=None, family="qwen3_vl", *, kind="text", workers=1, towers="auto", dataset=None, **settings):
        if records is not None:
            settings["train"] = write(folder / f"records-{next(numbers)}.jsonl", records)
        data = DataConfig(**{"packing": False, "shuffle": False, "cache_dir": folder.parent / "cache", **settings})
        model = ModelConfig(path=vlm(family) if isinstance(family, str) else family)
        tokenizer = prepare.tokenizer = load_tokenizer(model, data)
        given = {"records": kind, "workers": workers, "towers": towers, "dataset": dataset}
        processor = load_processor(model, data, tokenizer)
        return prepare_data(data, tokenizer, vocab_size=50_000, seed=0, processor=processor, **given)

    return prepare


@pytest.fixture
def stock(vlm, folder):
    """The processor's inputs for a chat whose images are files of the folder."""

    def opened(part):
        return part | {"image": str(folder / part["image"])} if part["type"] == "image" else part

    def stock(messages, family="qwen3_vl"):
        whole = [
            m if isinstance(m["content"], str) else m | {"content": [*map(opened, m["content"])]} for m in messages
        ]
        return stock_inputs(vlm(family), whole)

    return stock


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def text(words):
    return {"type": "text", "text": words}


def image(name):
    return {"type": "image", "image": name}


def sharegpt(*values):
    return [{"from": role, "value": value} for role, value in zip(("human", "gpt"), values, strict=True)]


def asked(name="a.png", question="What?", answer="A wave."):
    return {"messages": chat(f"<image>{question}", answer), "images": [name]}


def labelled_text(row, tokenizer):
    return tokenizer.decode(row.shift_labels[row.shift_labels != IGNORE].tolist())


def assert_same_images(row, expected):
    pixels = torch.cat([media.inputs["pixel_values"] for _, media in row.media])
    assert torch.equal(pixels, expected["pixel_values"])


def assert_whole(row, placeholder):
    """Each placeholder is one of an image, which is all there."""
    covered = np.zeros(len(row), dtype=bool)
    for start, media in row.media:
        own = media.inputs["input_ids"][0, media.span.start : media.span.stop]
        assert row.input_ids[start : start + len(media)].tolist() == own.tolist()
        covered[start : start + len(media)] = True
    assert covered[row.input_ids == placeholder].all()
    assert (row.shift_labels[:-1][covered[1:]] == IGNORE).all()


CHATS = [
    chat([image("a.png"), text("What?")], "One."),
    chat([text("Compare\n"), image("b.png"), text(" with "), image("a.png"), image("c.png")], "One."),
    chat([image("c.png")], "One.", "And?", "Two.", [text("This? "), text(" Or:"), image("b.png")], "Three."),
    chat("No picture.", "One."),
    [{"role": "system", "content": "Be brief."}, *chat([text("What?"), image("a.png")], "One.")],
]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3", "llava", "smolvlm"])
def test_tokens_are_the_stock_processors(prepare, stock, family):
    records = [{"messages": messages} for messages in CHATS]
    prepared = prepare(records, family)
    assert prepared.has_media
    assert prepared.summary.endswith("The records have 7 images.")
    for row, messages in zip(training_rows(prepared), CHATS, strict=True):
        assert row.input_ids.tolist() == stock(messages, family)["input_ids"][0].tolist()
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        assert [each.strip() for each in labelled_text(row, prepare.tokenizer).split("<end>")] == [*answers, ""]
    rows = training_rows(prepare(records, family, train_on="all", packing=True))
    assert len(rows) == 1
    assert len(rows[0].media) == 7
    start = rows[0].media[0].start
    assert_whole(rows[0], rows[0].input_ids[start])
    assert (rows[0].shift_labels == IGNORE).sum() == len(CHATS) + sum(len(media) for _, media in rows[0].media)


def test_every_form_gives_the_same_row(prepare, stock, folder):
    encoded = base64.b64encode((folder / "a.png").read_bytes()).decode()
    url = f"data:image/png;base64,{encoded}"
    question = [IMAGE | {"text": None}, text("What?") | {"image": None}]
    records = [
        {"messages": chat(question, [text("A wave.")]), "images": ["a.png"]},
        {"messages": chat(question, "A wave."), "image": str(folder / "a.png"), "images": None},
        {"messages": chat("What?", "A wave."), "images": [encoded]},
        {"prompt": chat(question), "completion": chat("", "A wave.")[1:], "images": [{"path": "a.png"}]},
        asked() | {"videos": [], "audios": None},
        {"instruction": "<image>What?", "input": "", "output": "A wave.", "images": '["a.png"]'},
        {"conversations": sharegpt("<image>\nWhat?", "A wave."), "image": "a.png"},
        {"conversations": sharegpt("<image>\nWhat?", "A wave."), "image": ["a.png"]},
        *(
            {"messages": chat([part, text("What?")], "A wave.")}
            for part in (
                {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
                {"type": "input_image", "image_url": url},
                {"type": "image_url", "value": "a.png"},
                {"type": "image", "path": "a.png"},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
            )
        ),
    ]
    expected = stock(chat([image("a.png"), text("What?")], "A wave."))
    prepared = prepare(records)
    assert ids_of(training_rows(prepared)) == expected["input_ids"].tolist() * len(records)
    for row in training_rows(prepared):
        assert_same_images(row, expected)
    [note] = prepared.notes
    assert "1 of 13 records was given their images at the start" in note
    cached = b"".join(file.read_bytes() for file in (folder.parent / "cache").rglob("*") if file.is_file())
    assert encoded[100:160].encode() not in cached
    assert (folder / "a.png").read_bytes()[100:160] not in cached


def test_marks_take_the_images_in_turn(prepare, stock, folder):
    record = {"messages": chat("Is <image> like<image>?", "No.", "And\n<image>", "Yes."), "pictures": [*SIZES]}
    first = [text("Is "), image("a.png"), text(" like"), image("b.png"), text("?")]
    expected = stock(chat(first, "No.", [text("And"), image("c.png")], "Yes."))
    path = write(folder / "renamed.jsonl", [record, {"text": "No such column."}])
    row, plain = training_rows(prepare(train={"path": path, "columns": {"images": "pictures"}}))
    assert row.input_ids.tolist() == expected["input_ids"][0].tolist()
    assert_same_images(row, expected)
    assert not plain.media
