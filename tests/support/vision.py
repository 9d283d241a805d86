"""Tiny vision-language models with their processors. They are an oracle, so none of the library's code is used here.

    folder = save_vlm("qwen3_vl", tmp_path / "model")
    parts = [{"type": "image", "image": picture(0, 40, 24)}, {"type": "text", "text": "What is it?"}]
    inputs = stock_inputs(folder, [{"role": "user", "content": parts}, {"role": "assistant", "content": "A wave."}])
    logits = stock_model(folder)(**inputs).logits

    family                    an image's tokens     what is particular
    qwen3_vl, qwen3_vl_moe    1 to 36, by its size  three-axis positions, deepstack features after two blocks of three
    qwen3_5, qwen3_5_moe      1 to 36, by its size  three-axis positions, a linear-attention block
    gemma3                    9                     not causal inside an image, a window of 8
    gemma4                    up to 70, by shape    inputs for each layer, shared keys, an audio tower
    gemma4_moe                up to 70, by shape    not causal inside an image, a window of 8
    mistral3                  2 to 30, by its size  a break token after each row of patches
    llava                     9                     an unused last block in the tower; the template reads only parts
    smolvlm                   4 a tile, 3 or 5      tokens between the tiles; the template reads only parts

A turn ends with `<end>`. The tokenizer has one token a byte, and adds BOS.
"""

import copy
import functools
import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.smolvlm import processing_smolvlm

from tests.support.data import byte_tokenizer
from tests.support.published_configs import TOKENS
from tests.support.vision_configs import FAMILIES as _FAMILIES

FAMILIES = tuple(_FAMILIES)


def save_vlm(family, folder, seed=0, **fields):
    """Write fp32 weights, the tokenizer, the processor and the template. A dict in `fields` updates that section."""
    own, folder = _FAMILIES[family], Path(folder)
    fields = {name: own.config[name] | value if isinstance(value, dict) else value for name, value in fields.items()}
    config = transformers.CONFIG_MAPPING[own.config["model_type"]].from_dict(copy.deepcopy(own.config | fields))
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for param in model.parameters():  # Some start as zeros, which would hide all that comes before them.
            param.add_(0.05 * torch.randn_like(param))
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(({name: f"<{name}>" for name in TOKENS} | own.tokens).values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    named = {attribute: own.tokens[name] for attribute, name in own.attributes.items()}
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | named | {"extra_special_tokens": named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "processor_config.json").write_text(json.dumps(own.processor, indent=2))
    (folder / "chat_template.jinja").write_text(own.template)
    return folder


def stock_model(folder, dtype=torch.float32):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)


@functools.cache
def stock_processor(folder):
    """Without torchvision it has the PIL back end, and takes no video."""
    if transformers.utils.is_torchvision_available():
        return transformers.AutoProcessor.from_pretrained(folder)
    settings = json.loads(Path(folder, "processor_config.json").read_text())
    kind = _processor_class(settings.pop("processor_class"))
    pixels = settings["image_processor"]
    settings["image_processor"] = getattr(transformers, pixels.pop("image_processor_type") + "Pil")(**pixels)
    if "video_processor" in settings:
        settings["video_processor"] = SimpleNamespace(num_frames=None, fps=None)
    if "feature_extractor" in settings:
        settings["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with mock.patch.object(kind, "check_argument_for_proper_class"), mock.patch.object(processing_smolvlm, "num2words"):
        return kind(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings)


def _processor_class(name):
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # Its module takes one function from the torchvision back end, and the PIL one has the same.
    package = "transformers.models.pixtral"
    pil = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    with mock.patch.dict(sys.modules, {f"{package}.image_processing_pixtral": pil}):
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def picture(seed, width, height):
    """Waves of colour with noise, so that no two patches are alike at any scale."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width][..., None]
    waves = np.sin(random.uniform(2, 9, 3) * rows / height + random.uniform(2, 9, 3) * columns / width + seed)
    return Image.fromarray((128 + 90 * waves + random.uniform(-35, 35, waves.shape)).astype(np.uint8))


def stock_inputs(folder, messages, **options):
    """One chat as a batch of one row. An image is a part `{"type": "image", "image": a picture or a path}`."""
    as_parts = [
        each | {"content": [{"type": "text", "text": each["content"]}]} if isinstance(each["content"], str) else each
        for each in messages
    ]
    return stock_processor(folder).apply_chat_template(
        as_parts, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
