"""The rows of `model_table.py` that train on images: one for each of transformers' image-text-to-text types."""

import json
import re
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import InputError
from hyper_parallel.models.building.build import build_on_meta
from hyper_parallel.models.building.processor import stored_processor
from tests.support.vision import picture, stock_model
from tests.support.vision_type_settings import SETTINGS, Settings
from tests.support.vision_types import save_type

ROWS = [f"{name}:images" for name in sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)]
# Why the stock model cannot be built small, or has no use for a chat with images. It is said only if that is so.
UNSUITED = {
    "evolla": "it reads proteins, and no images",
    "instructblipvideo": "it reads only videos",
    "mistral4": "it has no tower and no processor",
    "pi0": "it predicts a robot's actions, and no text",
    "pi05": "it predicts a robot's actions, and no text",
}
NOT_BUILT = {
    "chameleon": "its default config lacks the names of the codes that it turns an image into",
    "cosmos3_edge": "its processor does not give the mm_token_type_ids that its model demands",
    "deepseek_ocr2": "shrinking does not keep the widths of its two towers equal",
    "diffusion_gemma": "its default config lacks the number of its experts",
    "fuyu": "its processor fails on the table's tokenizer and images",
    "kosmos-2.5": "its processor gives every image 4,096 patches, and is not set for small ones",
    "molmo3": "its processor and its tower are not set to the same number of tokens",
    "emu3": "shrinking does not keep the widths inside its image tokenizer equal",
}
_SIZES = [(48, 32), (32, 56), (40, 40)]
_IMAGES_BY_RECORD = [[0], [1, 2], [], [2], [], [0, 1], [1], [], [2, 0]]


def save_with_data(model_type, folder):
    """The settings of a run on its images. It raises unless stock transformers trains it on one."""
    warnings.simplefilter("ignore")
    _refuse_by_config(model_type)
    save_type(model_type, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor, stock = stored_processor(folder, False, tokenizer), stock_model(folder).train()

    def train_on(numbers):
        parts = [*({"type": "image"} for _ in numbers), {"type": "text", "text": "What is it?"}]
        text = tokenizer.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
        inputs = processor(text=[text], images=[picture(n, *_SIZES[n]) for n in numbers], return_tensors="pt")
        stock(**{**inputs.to(torch.float32), "labels": inputs["input_ids"]}, use_cache=False).loss.backward()
        return inputs["input_ids"].size(1)

    tokens, most = train_on([0]), 2
    try:
        tokens = train_on([1, 2])
    except Exception:  # it takes one image for a record
        most = 1
    with Path(folder, "train.jsonl").open("w") as file:
        for number, images in enumerate(_IMAGES_BY_RECORD):
            print(json.dumps(_record(number, images[:most])), file=file)
    for number, size in enumerate(_SIZES):
        picture(number, *size).save(Path(folder, f"{number}.png"))
    data = {"train": f"{folder}/train.jsonl", "cache_dir": f"{folder}/cache", "seq_len": 2 * tokens + 64}
    return ["model.freeze=[]", "data.packing=true", *(f"data.{key}={value}" for key, value in data.items())]


def _refuse_by_config(model_type):
    """No model need be built to see that an encoder-decoder is refused."""
    start = SETTINGS.get(model_type, Settings()).start
    if (config := transformers.AutoConfig.for_model(model_type, **start)).is_encoder_decoder:
        try:
            build_on_meta(config, ModelConfig(path=model_type), torch.float32)
        except InputError:
            raise EncoderDecoderError from None


class EncoderDecoderError(Exception):
    pass


def _record(number, images):
    question = " and ".join(["<image>"] * len(images))
    turns = {"user": f"See {question}, {number}?", "assistant": "It is a wave" + "!" * number}
    record = {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
    return record | ({"images": [f"{each}.png" for each in images]} if images else {})


def missing_library(message):
    found = re.search(r"requires the (\w+) library|No module named '(\w+)'", message)
    return found and (found[1] or found[2]).lower()
