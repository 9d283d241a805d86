"""Tokens and pixels against the stock processor's, for a whole chat in one call."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from transformers.utils import is_torchvision_available

from hyper_parallel.batch import PlacedMedia
from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data import load_processor, load_tokenizer
from hyper_parallel.data.media.calls import Processed, ProcessorCall
from hyper_parallel.data.media.items import are_independent
from hyper_parallel.data.media.marks import Roles
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.tokenizer import tokenizer_identity
from hyper_parallel.errors import DataError, ModelError
from tests.support.data import byte_tokenizer
from tests.support.image_steps import folder_of
from tests.support.video import stand_in_videos
from tests.support.vision import picture, stock_processor

# Older releases of transformers need torchvision even for its PIL back end.
SMOLVLM = pytest.param(
    "smolvlm",
    marks=pytest.mark.skipif(hasattr(transformers.SmolVLMImageProcessorPil, "is_dummy"), reason="needs torchvision"),
)
FAMILIES = ("qwen3_vl", "gemma3", "gemma4", "mistral3", "llava", SMOLVLM)
PICTURES = [picture(0, 40, 24), picture(1, 17, 90), picture(2, 8, 8), picture(3, 40, 24)]
FRAMES = [picture(seed, 16, 24) for seed in range(3)]
RECORD = Record({}, "it")

needs_torchvision = pytest.mark.skipif(not is_torchvision_available(), reason="video processors need torchvision")


def text_of(processor, kinds):
    parts = [part for kind in kinds for part in ({"type": kind}, {"type": "text", "text": "And?"})]
    chat = [{"role": "user", "content": parts}]
    return processor.stock.tokenizer.apply_chat_template(chat, chat_template=processor.chat_template, tokenize=False)


def document(processor, shown, fps=None):
    """The text before the processor, the tokens and the media. A list is a video."""
    references = [
        processor.video(each, RECORD, fps) if isinstance(each, list) else processor.image(each, RECORD)
        for each in shown
    ]
    text = text_of(processor, [each["kind"] for each in references])
    expanded, _, items = processor.expand(text, references)
    ids, items = processor.stock.tokenizer.encode(expanded, add_special_tokens=False), json.loads(json.dumps(items))
    return text, torch.tensor(ids), list(map(PlacedMedia, processor.starts(ids, items), map(processor.media, items)))


def called(stock, text, **options):
    outputs = dict(stock(text=[text], add_special_tokens=False, return_tensors="pt", **options))
    del outputs["attention_mask"]
    return outputs


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


def assert_matches(processor, ids, placed, expected):
    """What is known without pixels, and all that the one call for `verify` gives."""
    assert_same(processor.stock_inputs(ids, placed), expected)
    for name in placed[0].media.token_inputs:
        values = torch.zeros_like(expected[name][0])
        for start, media in placed:
            values[start : start + len(media)] = media.token_inputs[name]
        assert torch.equal(values, expected[name][0])
    for name in {name for _, media in placed for name in media.sizes}:
        assert torch.equal(torch.cat([media.sizes[name] for _, media in placed if name in media.sizes]), expected[name])
    for start, media in placed:
        assert torch.equal(media.inputs["input_ids"][0, media.span], ids[start : start + len(media)])


@pytest.mark.parametrize("family", FAMILIES)
def test_images_get_the_stock_processors_tokens_and_pixels(family, processor_of):
    processor, stock = processor_of(family), stock_processor(folder_of(family))
    text, ids, placed = document(processor, PICTURES)
    assert_matches(processor, ids, placed, called(stock, text, images=[PICTURES]))
    placeholder = transformers.AutoConfig.from_pretrained(folder_of(family)).image_token_id
    assert (
        sum(int((ids[at : at + len(each)] == placeholder).sum()) for at, each in placed) == (ids == placeholder).sum()
    )
    for (_, media), image in zip(placed, PICTURES, strict=True):
        assert_same(media.inputs, called(stock, processor.mark("image"), images=[[image]]))
    assert {name for name in placed[0].media.inputs if "type_ids" in name} == placed[0].media.token_inputs.keys()


def test_images_that_the_processor_treats_together_are_one_media(processor_of, changed_model):
    """This one tiles an image only if it is alone."""
    pixels = {"size": {"height": 12, "width": 12}, "image_grid_pinpoints": [[24, 24], [12, 36]]}
    folder = changed_model(
        "llava",
        processor_class="LlavaOnevisionProcessor",
        num_image_tokens=9,
        image_processor=pixels | {"image_processor_type": "LlavaOnevisionImageProcessor"},
        patch_size=None,
        num_additional_image_tokens=None,
    )
    processor = processor_of(folder)
    text, ids, placed = document(processor, PICTURES[:2])
    expected = called(processor.stock, text, images=[PICTURES[:2]])
    assert len(placed) == 1
    assert_matches(processor, ids, placed, expected)
    assert torch.equal(placed[0].media.inputs["pixel_values"], expected["pixel_values"])


def test_equal_tokens_do_not_make_images_independent():
    def outputs(*shape, value=1.0, **others):
        return Processed("", {"pixel_values": torch.full(shape, value), **others})

    roles, one, two = Roles(*[frozenset()] * 3), torch.ones(1), torch.ones(2)
    assert are_independent(outputs(2, 4), [outputs(1, 4), outputs(1, 4)], roles)
    assert not are_independent(outputs(2, 4, value=0.5), [outputs(1, 4), outputs(1, 4)], roles)
    assert not are_independent(outputs(2, 4), [outputs(1, 4), outputs(1, 3)], roles)
    assert are_independent(outputs(2, 4, sizes=two), [outputs(1, 4, sizes=one), outputs(1, 3, sizes=one)], roles)


def test_a_size_is_measured_once(processor_of):
    document(processor := processor_of(), PICTURES[:1])
    with mock.patch.object(ProcessorCall, "__call__", side_effect=AssertionError):
        document(processor, PICTURES[3:])


def test_tokens_that_depend_on_the_content_are_measured_for_each_image(processor_of):
    processor = processor_of()
    usual = processor.stock.image_processor

    def without_blank_half(images, **options):
        halved = [each.crop((0, 0, 16, 16)) if each.getpixel((0, 0)) == (255,) * 3 else each for each in images[0]]
        return usual(halved, **options)

    processor.stock.image_processor = mock.Mock(wraps=usual, side_effect=without_blank_half, merge_size=2)
    processor.stock.image_processor.valid_kwargs = usual.valid_kwargs
    blank = PICTURES[0].point(lambda _: 255)
    assert [len(document(processor, [each])[2][0].media) for each in (PICTURES[0], blank)] == [15, 4]


def test_other_tokens_than_the_cached_ones_are_an_error(processor_of, changed_model):
    ((_, media),) = document(processor_of("llava"), PICTURES[:1])[2]
    other = processor_of(changed_model("llava", patch_size=2))
    assert other.identity != processor_of("llava").identity != processor_of("llava", image_pixels=99).identity
    with pytest.raises(DataError, match="other tokens than when the data was prepared"):
        other.media(media.item).load()


def test_image_pixels_scales_down_what_has_more(processor_of):
    processor, images = processor_of(image_pixels=600), [picture(0, 90, 50), picture(1, 24, 24)]
    text, ids, placed = document(processor, images)
    scaled = [images[0].resize((32, 18)), images[1]]
    assert_matches(processor, ids, placed, called(stock_processor(folder_of("qwen3_vl")), text, images=[scaled]))
    assert not processor.notes()


@pytest.mark.parametrize("family", ["gemma4", SMOLVLM])
def test_a_processor_that_scales_up_again_gets_a_note(processor_of, family):
    assert "saves no tokens" in processor_of(family, image_pixels=600).notes()[0]
    assert not processor_of(family).notes()


def test_an_image_that_the_processor_refuses_is_a_data_error(processor_of):
    with pytest.raises(DataError, match=r"refuses the image of 900x2 pixels: .*aspect ratio"):
        document(processor_of(), [picture(0, 900, 2)])


def test_a_stray_placeholder_is_refused(processor_of):
    processor = processor_of("gemma3")
    text, _, items = processor.expand(processor.mark("image"), [processor.image(PICTURES[0], RECORD)])
    for wrong in ("<image_soft_token>" + text, text + "<image_soft_token>", ""):
        with pytest.raises(DataError, match="not where the processor puts them"):
            processor.starts(processor.stock.tokenizer.encode(wrong), items)


def test_loads_run_on_threads_and_leave_the_runs_tokenizer_alone(tmp_path):
    """This processor pads, and adds a token."""
    model, data = ModelConfig(path=str(folder_of("gemma4"))), DataConfig(cache_dir=tmp_path)
    tokenizer = load_tokenizer(model, data)
    before, processor = tokenizer_identity(tokenizer), load_processor(model, data, tokenizer)
    media = [each for _, each in processor.made_up([(20 + 9 * n, 60) for n in range(4)])[1]]
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda each: each.load(), pickle.loads(pickle.dumps(media)) * 5))
    for found, each in zip(loaded, media * 5, strict=True):
        assert_same(found, each.inputs)
    assert tokenizer.backend_tokenizer.padding is None
    assert tokenizer_identity(tokenizer) == before


def test_made_up_images_follow_their_seeds(processor_of):
    processor = processor_of()
    (ids, (first, second)), (_, (again,)) = processor.made_up([(32, 16)] * 2), processor.made_up([(32, 16)], seed=1)
    assert processor.stock.tokenizer.decode(ids) == f"<|vision_start|>{'<|image_pad|>' * 8}<|vision_end|>" * 2
    assert (first.start, second.start) == (1, 11)
    assert first.media.key != second.media.key == again.media.key
    assert not torch.equal(first.media.inputs["pixel_values"], second.media.inputs["pixel_values"])
    assert_same(second.media.inputs, again.media.inputs)


def test_a_model_of_text_has_no_processor(processor_of, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "text")
    assert processor_of(tmp_path / "text") is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"processor_class": "FutureProcessor"}, "no processor FutureProcessor"),
        ({"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}, "trust_remote_code=true"),
        ({"image_processor": {"image_processor_type": "Gone"}, "processor_class": "Gemma3Processor"}, "Cannot load"),
        ({"processor_class": "GitProcessor"}, "GitProcessor cannot put images in a text"),
        (
            {"processor_class": "ChameleonProcessor", "image_seq_length": 4},
            "ChameleonProcessor cannot put images in a text",
        ),
    ],
)
def test_a_processor_that_cannot_work_is_refused_at_the_first_image(processor_of, changed_model, fields, message):
    processor = processor_of(changed_model("llava", **fields))
    with pytest.raises(ModelError, match=message):
        processor.mark("image")


def check_videos(processor, stock, fps, images=PICTURES[:1]):
    shown = [FRAMES, *images, FRAMES[::-1]]
    timing = [
        {"total_num_frames": count, "frames_indices": [*range(count)], "fps": fps, "duration": count / fps}
        for count in ((3, 3) if fps else ())
    ]
    text, ids, placed = document(processor, shown, fps)
    options = {"do_sample_frames": False} | ({"video_metadata": timing} if fps else {})
    options |= {"images": [images]} if images else {}
    assert_matches(processor, ids, placed, called(stock, text, videos=[[shown[0], shown[-1]]], **options))
    assert len(placed) == len(shown)
    return processor.stock.tokenizer.decode(ids), placed


@stand_in_videos()
@pytest.mark.parametrize(("fps", "last"), [(None, "<0.1 seconds>"), (0.5, "<4.0 seconds>")])
def test_a_video_has_its_timestamps(processor_of, fps, last):
    text, placed = check_videos(processor := processor_of(), processor.stock, fps)
    assert last in text
    assert [list(media.sizes) for _, media in placed] == [["video_grid_thw"], ["image_grid_thw"], ["video_grid_thw"]]


@needs_torchvision
@pytest.mark.parametrize("fps", [None, 0.5])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "smolvlm"])
def test_videos_get_the_stock_processors_tokens_and_pixels(processor_of, family, fps):
    check_videos(processor_of(family), stock_processor(folder_of(family)), fps, PICTURES[: family != "smolvlm"])


@stand_in_videos()
def test_a_processor_that_loses_an_image_beside_a_video_is_refused(processor_of):
    """As SmolVLM's does, whose two kinds of pixels have one name."""
    processor, usual = processor_of(), ProcessorCall.__call__

    def with_one_name(*arguments):
        text, tensors = usual(*arguments)
        return Processed(text, {name.removesuffix("_videos"): each for name, each in tensors.items()})

    with (
        mock.patch.object(ProcessorCall, "__call__", with_one_name),
        pytest.raises(DataError, match="loses the pixels"),
    ):
        document(processor, [PICTURES[0], FRAMES])


@needs_torchvision
def test_the_stand_in_gives_what_the_stock_video_processor_does(processor_of):
    with stand_in_videos():
        found = document(processor_of(), [FRAMES])[2][0].media.inputs
    assert_same(found, document(processor_of(), [FRAMES])[2][0].media.inputs)


@stand_in_videos()
@pytest.mark.parametrize(
    ("family", "frames", "fps", "message"),
    [
        ("qwen3_vl", "clip.mp4", None, "Video files are not decoded: .*ffmpeg"),
        ("qwen3_vl", FRAMES * 86, None, "258 frames, and the limit is 256"),
        ("qwen3_vl", PICTURES[:2], None, "frames of 17x90 and of 40x24 pixels"),
        ("qwen3_vl", FRAMES, 0, "fps is its frames a second"),
        ("gemma3", FRAMES, None, "Gemma3Processor takes no videos. Give the frames as images"),
    ],
)
def test_a_video_that_cannot_work_is_refused(processor_of, family, frames, fps, message):
    with pytest.raises(DataError, match=message):
        processor_of(family).video(frames, RECORD, fps)


def test_without_torchvision_a_video_is_refused(processor_of, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_torchvision_available", lambda: False)
    with pytest.raises(DataError, match="takes no videos: it needs torchvision"):
        processor_of().video(FRAMES, RECORD)
