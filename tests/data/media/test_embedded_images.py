"""Images inside a data file or a data set are read again from there, in any order."""

import base64
import csv
import gzip
import io
import json
import random

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import torch

from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data import load_processor, load_tokenizer, prepare_data
from hyper_parallel.data.reading import again, arrow, json_text
from hyper_parallel.errors import DataError
from tests.support.hub import as_new_process, running_hub
from tests.support.image_steps import folder_of
from tests.support.vision import picture, stock_processor

PICTURES = [picture(seed, 24 + 8 * (seed % 3), 32) for seed in range(11)]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def records(form=lambda content: base64.b64encode(content).decode(), pictures=PICTURES):
    return [{"prompt": "<image>Où?", "completion": f"{n}", "image": form(png(each))} for n, each in enumerate(pictures)]


def lines(end="\n", **options):
    return "".join(json.dumps(each, ensure_ascii=False) + end for each in records(**options))


def written(path, content):
    path.write_bytes(content)
    return {"train": path}


def parquet(path, **options):
    table = pyarrow.Table.from_pylist(records(lambda content: {"bytes": content, "path": None}))
    table = table.append_column("topic", table["completion"].dictionary_encode())
    pyarrow.parquet.write_table(table, path, use_dictionary=False, write_statistics=False, **options)
    return {"train": path}


def dataset():
    return datasets.Dataset.from_list(records(bytes)).cast_column("image", datasets.Image())


def saved(path):
    dataset().save_to_disk(path, num_shards=3)
    return {"train": path}


def table(path):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([records()[0], *(each.values() for each in records())])
    return {"train": path}


IN_PLACE = {
    "json lines": lambda path: written(path / "a.jsonl", lines().encode()),
    "windows": lambda path: written(path / "a.jsonl", lines("\r\n").encode("utf-8-sig")),
    "utf-16": lambda path: written(path / "a.jsonl", lines().encode("utf-16")),
    "json array": lambda path: written(path / "a.json", json.dumps(records(), indent=2).encode()),
    "parquet": lambda path: parquet(path / "a.parquet", row_group_size=2),
    "saved": lambda path: saved(path / "saved"),
    "given": lambda path: {"dataset": dataset().select(range(10, -1, -1)).select(range(10, -1, -1))},
}
COPIED = {
    "gzip": lambda path: written(path / "a.jsonl.gz", gzip.compress(lines().encode())),
    "large row groups": lambda path: parquet(path / "a.parquet", row_group_size=7),
    "csv": lambda path: table(path / "a.csv"),
    "one object": lambda path: written(path / "a.json", json.dumps({"data": records()}).encode()),
}


@pytest.fixture
def media_of(tmp_path, monkeypatch):
    for module in (arrow, json_text):
        monkeypatch.setattr(module, "PIECE_SIZE", 7000)
    monkeypatch.setattr(again, "LARGEST_READ_WHOLE", 10_000)

    def media_of(dataset=None, **settings):
        model = ModelConfig(path=str(folder_of("qwen3_vl")))
        data = DataConfig(cache_dir=tmp_path / "cache", packing=False, shuffle=False, **settings)
        tokenizer = load_tokenizer(model, data)
        processor = load_processor(model, data, tokenizer)
        prepared = prepare_data(
            data, tokenizer, vocab_size=512, seed=0, workers=1, dataset=dataset, processor=processor
        )
        (rows,) = prepared.training.values()
        return [rows[number].media[0].media for number in range(len(rows))]

    return media_of


@pytest.mark.parametrize("form", [*IN_PLACE, *COPIED])
def test_embedded_images_are_read_again_in_any_order(form, media_of, tmp_path):
    source = (IN_PLACE | COPIED)[form](tmp_path)
    media_of(**source)
    pairs = list(zip(media_of(**source), PICTURES, strict=True))  # from the cache
    stock = stock_processor(folder_of("qwen3_vl")).image_processor
    for media, image in random.Random(0).sample(pairs, len(pairs)):
        assert torch.equal(media.inputs["pixel_values"], stock(image, return_tensors="pt")["pixel_values"])
        assert len(json.dumps(media.item)) < 1000
    assert (tmp_path / "cache/images").exists() == (form in COPIED)


def test_a_hub_data_sets_images_are_read_from_its_own_cache(media_of, tmp_path):
    (tmp_path / "set").mkdir()
    dataset().to_parquet(tmp_path / "set/train.parquet")
    with running_hub() as hub, as_new_process(hub.url, tmp_path / "home"):
        hub.push("some/set", tmp_path / "set", "datasets")
        found = media_of(train={"path": "some/set", "split": "train[3:]"})
    for media, expected in zip(found[::-1], media_of(dataset())[:2:-1], strict=True):
        assert torch.equal(media.inputs["pixel_values"], expected.inputs["pixel_values"])
    assert not (tmp_path / "cache/images").exists()


def test_a_key_follows_the_content_and_not_the_place(media_of, tmp_path):
    keys = [[each.key for each in media_of(**IN_PLACE[form](tmp_path))] for form in ("json lines", "parquet", "given")]
    assert keys[0] == keys[1] == keys[2]
    assert len(set(keys[0])) == len(PICTURES)


@pytest.mark.parametrize("after", [lambda: lines(pictures=PICTURES[::-1]), lambda: "", lambda: "\n" + lines()[::-1]])
def test_a_data_file_that_changes_during_a_run_gives_no_other_image(media_of, tmp_path, after):
    media = media_of(**IN_PLACE["json lines"](tmp_path))
    (tmp_path / "a.jsonl").write_text(after(), encoding="utf-8")
    with pytest.raises(DataError, match=r"The image in .*a\.jsonl, line 4 has changed since the data was prepared"):
        media[3].load()
