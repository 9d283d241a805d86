"""Records with images, against the stock processor's own `apply_chat_template`."""

import base64
import itertools
import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from hyper_parallel.cli import main
from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data import IGNORE, load_processor, load_tokenizer, prepare_data, sample_rows, streaming
from hyper_parallel.data.media import decoding
from hyper_parallel.data.reading import chunks, json_text
from hyper_parallel.data.show import marked_text
from hyper_parallel.errors import DataError
from tests.support.data import byte_tokenizer, chat, evaluation_rows, ids_of, training_rows
from tests.support.hub import as_new_process, running_hub
from tests.support.video import stand_in_videos
from tests.support.vision import picture, save_vlm, stock_inputs, stock_processor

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
        return stock_inputs(vlm(family) if isinstance(family, str) else family, whole)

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
    [{"role": "system", "content": [text("Be brief.")]}, *chat([text("What?"), image("a.png")], "One.")],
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


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("mistral3", "mistral_medium_3_5"),
        ("llava", "llava_next"),
        ("smolvlm", "smolvlm"),
    ],
)
def test_published_templates_in_the_processors_own_file(prepare, stock, vlm, tmp_path, family, template):
    model = shutil.copytree(vlm(family), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["\n\n\n", "<|im_end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"])
    tokenizer.backend_tokenizer.save(str(model / "tokenizer.json"))
    source = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    stock_processor(model).chat_template = source
    chats = [CHATS[3], *CHATS]
    for row, messages in zip(training_rows(prepare([{"messages": m} for m in chats], model)), chats, strict=True):
        assert row.input_ids.tolist() == stock(messages, model)["input_ids"][0].tolist()
        labelled = re.sub(r"<think>\s*|\s*</think>|<[^>]*>", " ", labelled_text(row, prepare.tokenizer))
        assert labelled.split() == [message["content"] for message in messages if message["role"] == "assistant"]
    text_only = prepare([{"messages": CHATS[3]}], model)
    assert not text_only.has_media
    assert ids_of(training_rows(text_only)) == stock(CHATS[3], model)["input_ids"].tolist()


def test_plain_texts_get_the_marks_that_the_template_writes(prepare, vlm, folder):
    records = [
        {"text": "A <image> wave.", "image": "a.png"},
        {"prompt": "A <image>", "completion": " wave.", "images": ["a.png"]},
        {"text": "Only beside it.", "image": "nowhere.png"},
    ]
    whole, completed, plain = training_rows(prepare(records))
    written = "A <|vision_start|><|image_pad|><|vision_end|> wave.</s>"
    expected = stock_processor(vlm("qwen3_vl"))(text=[written], images=[str(folder / "a.png")])["input_ids"]
    assert ids_of([whole, completed]) == 2 * [list(expected[0])]
    assert labelled_text(whole, prepare.tokenizer) == "A <|vision_start|><|vision_end|> wave.</s>"
    assert labelled_text(completed, prepare.tokenizer) == " wave.</s>"
    assert not plain.media


def test_parts_that_are_only_context_stay_so_around_an_image(prepare):
    first = {"role": "user", "content": [text("Hide "), image("a.png"), text(" this.")], "weight": 0}
    second = [text("Keep "), image("b.png"), text("secret") | {"weight": 0}]
    [row] = training_rows(prepare([{"messages": [first, *chat("", "One.", second, "Two.")[1:]]}], train_on="all"))
    labelled = labelled_text(row, prepare.tokenizer)
    assert re.findall("Hide|this|Keep|secret|One|Two", labelled) == ["One", "Keep", "Two"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asked("gone.png"), "the image .*gone.png does not exist"),
        (asked("records-0.jsonl"), "in no format that Pillow reads"),
        (asked("http://127.0.0.1:9/a.png"), "data.fetch_urls=true"),
        (asked(question="<image>"), "1 image in `images`, but its prompts have 2 places"),
        (asked() | {"images": ["a.png", "b.png"]}, "2 images in `images`, but its prompts have 1 place"),
        (asked() | {"images": []}, "no images in `images`, but its prompts have 1 place"),
        ({"messages": chat("<image>What?", "A wave.")}, "no images in `images`"),
        ({"messages": chat([IMAGE, IMAGE], "A wave."), "image": "a.png"}, "1 image in `image`, but .* 2 places"),
        (asked(question="<|image_pad|>"), r"text has <\|image_pad\|>"),
        ({"messages": chat("What?", "<|video_pad|>")}, r"text has <\|video_pad\|>"),
        ({"text": "A <|image_pad|>."}, r"text has <\|image_pad\|>"),
        ({"messages": chat("Draw.", [image("a.png")])}, "an assistant message has an image"),
        ({"input_ids": [5, 6], "images": ["a.png"]}, "`images` cannot go with given tokens"),
        (asked() | {"audios": ["a.wav"]}, "`audios` is not supported. Audio cannot"),
        ({"messages": chat([{"type": "input_audio", "input_audio": {}}], "a")}, "input_audio. Audio cannot"),
    ],
)
def test_a_record_whose_images_do_not_fit_is_refused_by_line(prepare, record, message):
    with pytest.raises(DataError, match=rf"records-0\.jsonl, line 2: .*{message}"):
        prepare([asked(), record])


def test_markup_in_a_record_without_images_is_text(prepare):
    rows = training_rows(prepare([asked(), {"messages": chat("Is <image> like <video>?", "<image>")}]))
    assert "Is <image> like <video>?" in prepare.tokenizer.decode(rows[1].input_ids.tolist())


def test_marks_whose_images_are_not_read_do_not_pass_in_silence(prepare):
    record = {"messages": chat("<image>\nWhat?", "A wave.")}
    with pytest.raises(DataError, match=r"line 1: .*columns: \{images: img\}"):
        prepare([record | {"img": ["a.png"]}])
    assert any("<image> as text" in note for note in prepare([record]).notes)


def test_an_image_that_truncation_removes_is_reported(prepare):
    late = {"messages": [*chat("Hi", "Hello."), *chat("<image>What?", "A wave.")], "images": ["b.png"]}
    assert any("cut before an image" in note for note in prepare([late], seq_len=40).notes)
    assert not any("cut before an image" in note for note in prepare([late]).notes)


def test_an_image_in_a_judged_answer_is_refused_with_its_line(prepare):
    first, *others = [*chat("Hi", "Hello."), *chat("<image>What?", "A wave.")]
    with pytest.raises(DataError, match="line 1: this answer has an image"):
        prepare([{"prompt": [first], "completion": others, "label": True, "images": ["b.png"]}], kind="judged")


def test_a_run_that_cannot_read_images_refuses_them(prepare, tmp_path):
    with pytest.raises(DataError, match=r"line 1: this record has an image, but model\.towers=false"):
        prepare([asked()], towers=False)
    byte_tokenizer().save_pretrained(tmp_path / "plain")
    with pytest.raises(DataError, match="line 1: this record has an image, but the model has no processor"):
        prepare([asked()], tmp_path / "plain")


def test_text_alone_has_the_cache_that_it_has_without_a_processor(prepare, folder):
    path = write(folder / "text.jsonl", [{"messages": chat("Is <image> a tag?", "Yes."), "image": "a.png"}])
    settings = {"train": path, "ignore_fields": ["image"], "cache_dir": folder / "own", "packing": False}
    prepared = prepare(**settings)
    entries = sorted((folder / "own").iterdir())
    without = prepare_data(DataConfig(**settings), prepare.tokenizer, vocab_size=50_000, seed=0)
    assert (prepared.description, prepared.has_media) == (without.description, False)
    assert sorted((folder / "own").iterdir()) == entries


def test_a_late_image_gives_all_sources_the_processors_tokens(prepare, stock, folder, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 2000)
    monkeypatch.setattr(json_text, "PIECE_SIZE", 2000)
    plain = {"messages": CHATS[3], "images": None}
    paths = [write(folder / "text.jsonl", [plain]), write(folder / "late.jsonl", [*200 * [plain], asked()])]
    rows = training_rows(prepare(family="llava", train=paths, workers=2))
    assert ids_of(rows[:-1]) == 201 * stock(CHATS[3], "llava")["input_ids"].tolist()
    assert_same_images(rows[-1], stock(CHATS[0], "llava"))

    streamed = {"family": "llava", "train": paths[1], "streaming": True}
    with pytest.raises(DataError, match=r"line 201: .* Set model\.towers=true"):
        next(prepare(**streamed).steps(201))
    assert ids_of(next(prepare(**streamed, towers=True).steps(201)).rows) == ids_of(rows[1:])


@pytest.mark.parametrize("kind", ["parquet", "saved", "given", "streamed parquet", "hub", "streamed hub"])
def test_images_that_a_table_embeds(prepare, stock, vlm, folder, kind):
    question = [IMAGE | {"text": None}, text("What?")]
    records = [
        {
            "messages": chat(question, [text("One.")]),
            "images": [{"bytes": (folder / "a.png").read_bytes(), "path": "x"}],
        },
        {"messages": chat([text("No picture.")], [text("One.")]), "images": None},
    ]
    table = datasets.Dataset.from_list(records).cast_column("images", datasets.List(datasets.Image()))
    table.save_to_disk(folder / "saved")
    table.to_parquet(folder / "parquet" / "train.parquet")
    source = "someone/pictures" if "hub" in kind else folder / kind.split()[-1]
    settings = {"dataset": table} if kind == "given" else {"train": source, "streaming": "streamed" in kind}
    with running_hub() as hub, as_new_process(hub.url, folder.parent):
        hub.push("someone/pictures", folder / "parquet", "datasets")
        data = DataConfig(train=() if kind == "given" else source, packing=False, cache_dir=folder.parent / "cache")
        sample = sample_rows(ModelConfig(path=vlm("qwen3_vl")), data, dataset=settings.get("dataset"))
        for first, second in (sample, *(next(prepare(**settings).steps(2)).rows for _ in ("built", "opened again"))):
            assert ids_of([first, second]) == [stock(CHATS[n])["input_ids"][0].tolist() for n in (0, 3)]
            assert_same_images(first, stock(CHATS[0]))


def test_a_name_may_spell_its_accents_either_way(prepare, folder):
    shutil.copy(folder / "a.png", folder / "caf\u00e9.png")
    shutil.copy(folder / "a.png", folder / "the\u0301.png")
    assert prepare([asked("cafe\u0301.png"), asked("th\u00e9.png")]).media_counts == {"images": 2}


def test_a_folder_of_records_may_hold_their_images(prepare, folder):
    write(folder / "train.jsonl", [asked()])
    assert prepare(train=folder).media_counts == {"images": 1}


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm"])
def test_no_cut_goes_through_an_image(prepare, family):
    record = {"messages": chat("Hi", "Hello.", "<image>and<image><image>", "Three."), "images": [*SIZES]}
    [whole] = training_rows(prepare([record], family))
    placeholder = whole.input_ids[whole.media[0].start]
    longest = max(len(media) for _, media in whole.media) + 6
    for seq_len in range(whole.media[0].start - 1, len(whole), 9):
        [row] = training_rows(prepare([record], family, seq_len=seq_len))
        assert_whole(row, placeholder)
        assert seq_len - longest <= len(row) <= seq_len
        assert row.input_ids.tolist() == whole.input_ids[: len(row)].tolist()
        assert row.input_ids[-1] != whole.input_ids[whole.media[0].start - 1]  # which opens an image
    rows = training_rows(prepare([record], family, seq_len=longest, overlong="split"))
    assert np.concatenate([row.input_ids for row in rows]).tolist() == whole.input_ids.tolist()
    assert [media.key for row in rows for _, media in row.media] == [media.key for _, media in whole.media]
    for row in rows:
        assert_whole(row, placeholder)
        assert len(row) <= longest
    with pytest.raises(DataError, match=r"line 1: an image .* more tokens than data\.seq_len=4"):
        prepare([record], family, seq_len=4, overlong="split")


def test_pairs_and_judged_answers(prepare, stock):
    answers = {"chosen": "One.", "rejected": "Two."}
    question = [IMAGE, text("What?")]
    pairs = [
        {"prompt": chat(question), "images": ["a.png"]} | answers,
        {"conversations": sharegpt("<image>What?", "")[:1], "images": ["a.png"]} | answers,
        {"instruction": "What?", "image": "a.png"} | answers,
        {side: chat(question, answer) for side, answer in answers.items()} | {"images": ["a.png"]},
    ]
    expected = [stock(chat([image("a.png"), text("What?")], answer)) for answer in answers.values()]
    ids = [each["input_ids"][0].tolist() for each in expected]
    prepared = prepare(pairs, kind="pairs")
    assert prepared.media_counts == {"images": 4}
    assert ids_of(training_rows(prepared)) == 4 * [ids[0] + ids[1]]
    for row in training_rows(prepared):
        first, second = row.media
        assert (second.start - first.start, second.media.key) == (len(ids[0]), first.media.key)
        assert labelled_text(row, prepare.tokenizer) == "One.<end>Two.<end>"
    judged = training_rows(prepare([asked(answer="Two.") | {"kto_tag": False}, pairs[0]], kind="judged"))
    assert ids_of(judged) == [ids[1], *ids]
    for row in judged:
        assert_same_images(row, expected[0])

    late = {"chosen": chat("Hi", "One.", "<image>", "A."), "rejected": chat("Hi", "Two.", "<image>", "A.")}
    [whole] = training_rows(prepare([late | {"image": "b.png"}], kind="pairs"))
    [cut] = training_rows(prepare([late | {"image": "b.png"}], kind="pairs", seq_len=whole.media[0].start + 1))
    assert (len(cut), list(cut.media)) == (2 * (whole.media[0].start - 1), [])


def test_a_pair_may_differ_only_in_its_images(prepare, folder):
    picture(7, *SIZES["a.png"]).save(folder / "d.png")
    pair = {"chosen": chat([image("a.png")], "One."), "rejected": chat([image("d.png")], "One.")}
    [row] = training_rows(prepare([pair], kind="pairs"))
    assert len({media.key for _, media in row.media}) == 2


def test_a_changed_image_builds_the_cache_again_and_a_moved_one_is_the_same_data(prepare, stock, folder, tmp_path):
    path = write(folder / "train.jsonl", [asked(answer="One."), asked("b.png")])
    before = prepare(train=path)
    assert prepare(train=shutil.copytree(folder, tmp_path / "moved") / path.name).description == before.description
    descriptions = [before.description]
    for seed, size in ((8, SIZES["a.png"]), (9, (48, 48))):
        picture(seed, *size).save(folder / "a.png")
        now = prepare(train=path)
        assert now.description not in descriptions
        descriptions.append(now.description)
        assert ids_of(training_rows(now)[:1]) == stock(CHATS[0])["input_ids"].tolist()
        assert_same_images(training_rows(now)[0], stock(CHATS[0]))
    with pytest.raises(DataError, match=r"a\.png has changed"):
        training_rows(before)[0].media[0].media.load()
    (folder / "b.png").unlink()
    with pytest.raises(DataError, match=r"line 2: the image .*b\.png does not exist"):
        prepare(train=path)


def test_a_build_goes_on_after_an_image_is_mended(prepare, folder, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 60)
    monkeypatch.setattr(json_text, "PIECE_SIZE", 7)
    path = write(folder / "train.jsonl", [asked(), {"text": "Plain."}, asked("b.png"), asked("d.png")])
    with pytest.raises(DataError, match="line 4"):
        prepare(train=path)
    picture(8, 48, 48).save(folder / "d.png")
    assert prepare(train=path).description == prepare(train=path, cache_dir=folder.parent / "new").description
    picture(9, 48, 48).save(folder / "e.png")
    path = write(folder / "other.jsonl", [asked(), asked("b.png"), asked("f.png")])
    with pytest.raises(DataError, match="line 3"):
        prepare(train=path)
    shutil.copy(folder / "e.png", folder / "f.png")
    shutil.copy(folder / "e.png", folder / "a.png")  # which the unfinished build has read
    assert prepare(train=path).description == prepare(train=path, cache_dir=folder.parent / "new").description


def test_rows_of_a_mix_with_a_held_out_share_decode_nothing(prepare, folder, monkeypatch):
    records = [asked(name, f"{name} {number}") for number in range(4) for name in SIZES]
    plain = write(folder / "text.jsonl", [{"text": f"Text {number}."} for number in range(8)])
    sources = [{"path": write(folder / "images.jsonl", records), "weight": 1}, {"path": plain, "weight": 1}]
    keys = {name: row.media[0].media.key for name, row in zip(SIZES, training_rows(prepare(records[:3])), strict=True)}
    prepared = prepare(train=sources, eval=0.25, packing=True, seq_len=160, shuffle=True)
    monkeypatch.setattr(decoding, "decode", None)
    for rows, count in ((training_rows(prepared), 9), (evaluation_rows(prepared), 3)):
        names = [name for row in rows for name in re.findall(r"\w\.png", prepare.tokenizer.decode(row.input_ids))]
        assert [media.key for row in rows for _, media in row.media] == [keys[name] for name in names]
        assert len(names) == count
    assert {bool(row.media) for row in next(prepared.steps(8)).rows} == {True, False}


def test_a_stream_resumes_and_notices_other_images(prepare, folder, monkeypatch, caplog):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 300)
    monkeypatch.setattr(json_text, "PIECE_SIZE", 7)
    monkeypatch.setattr(streaming, "_MOST_WINDOW_INPUT", 1000)
    path = write(folder / "train.jsonl", [asked(name, str(number)) for number in range(10) for name in SIZES])

    def steps(position=None):
        return prepare(train=path, streaming=True, shuffle=True).steps(4, position=position)

    def contents(steps):
        rows = [row for _ in range(8) for row in next(steps).rows]
        return [(row.input_ids.tolist(), [(start, media.key) for start, media in row.media]) for row in rows]

    next(whole := steps())
    position = json.loads(json.dumps(whole.position))
    assert contents(steps(position)) == contents(whole)
    assert "images have changed" not in caplog.text
    picture(8, *SIZES["a.png"]).save(folder / "a.png")
    next(steps(position))
    assert "images have changed" in caplog.text


def test_a_sample_has_the_first_rows_and_writes_no_cache(prepare, vlm, folder):
    path = write(folder / "train.jsonl", [asked(name) for name in SIZES])
    model, data = ModelConfig(path=vlm("qwen3_vl")), DataConfig(train=path, cache_dir=folder / "unused")
    [row] = sample_rows(model, data)
    assert ids_of([row]) == ids_of(training_rows(prepare(train=path, packing=True)))
    assert_whole(row, row.input_ids[row.media[0].start])
    assert not (folder / "unused").exists()
    assert sample_rows(ModelConfig(path=folder / "no-model"), DataConfig(train=write(path, [{"text": "a"}]))) == []


@stand_in_videos()
def test_videos_as_frames_in_every_form(prepare, vlm, folder):
    frames = [f"frame-{number}.png" for number in range(4)]
    for seed, name in enumerate(frames):
        picture(seed, 16, 24).save(folder / name)
    both = [{"type": "video"}, text(" or "), IMAGE]
    records = [
        {"messages": chat("<video> or <image>", "One."), "videos": [frames], "images": ["a.png"]},
        {"conversations": sharegpt("<video>\n or <image>", "One."), "video": frames, "image": "a.png"},
        {"messages": chat(both, "One."), "videos": [frames], "images": ["a.png"]},
        {"messages": chat([both[0] | {"video": frames}, both[1], image("a.png")], "One.")},
        {"messages": chat([both[0] | {"video": frames, "fps": 0.5}], "One.")},
    ]
    prepared = prepare(records)
    *rows, slow = training_rows(prepared)
    model = ModelConfig(path=vlm("qwen3_vl"))
    processor = load_processor(model, DataConfig(), prepare.tokenizer).stock
    expected = processor(
        text=[processor.apply_chat_template(chat(both, "One."))],
        images=[[str(folder / "a.png")]],
        videos=[[[picture(seed, 16, 24) for seed in range(4)]]],
        return_tensors="pt",
    )
    assert ids_of(rows) == 4 * expected["input_ids"].tolist()
    assert prepared.media_counts == {"images": 4, "videos": 5}
    for row in rows:
        assert_whole(row, processor.video_token_id)
        assert torch.equal(row.media[0].media.inputs["pixel_values_videos"], expected["pixel_values_videos"])
    assert "<5.0 seconds>" in prepare.tokenizer.decode(slow.input_ids)
    [cut] = training_rows(prepare([{"text": "Look at <video>", "video": frames}], seq_len=40, overlong="truncate"))
    assert prepare.tokenizer.decode(cut.input_ids) == "<s>Look at "
    with pytest.raises(DataError, match="line 1: a video is a list of its frames"):
        prepare([{"messages": chat("<video>", "a"), "videos": ["a.mp4"]}])


def test_the_command_counts_images_and_shows_each_as_one_token(prepare, vlm, folder, capsys):
    path = write(folder / "train.jsonl", [asked(), asked("b.png")])
    config = {"model": {"path": str(vlm("qwen3_vl"))}, "data": {"train": str(path), "cache_dir": str(folder / "cache")}}
    (folder / "run.yaml").write_text(json.dumps(config))
    assert main(["prepare", str(folder / "run.yaml"), "--show", "1", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    [row] = training_rows(prepare(train=path, packing=True))
    assert (printed["images"], printed["shown"]) == (2, [marked_text(row, prepare.tokenizer)])
    counts = re.findall(
        r"<\|vision_start\|><\|image_pad\|>\u00d7(\d+)<\|vision_end\|>", marked_text(row, prepare.tokenizer)
    )
    assert counts == [str(len(media)) for _, media in row.media]
    assert marked_text(row, prepare.tokenizer).count("⟦A wave.<end>⟧") == 2
