"""A tiny model of any image-text-to-text type, from its default config, with its own processor class."""

import importlib.util
import inspect
import json
import re
from pathlib import Path

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from hyper_parallel.config import ModelConfig
from hyper_parallel.core.nested import merged
from hyper_parallel.models.building.shrink import default_config, shrink_config, without_dropout
from hyper_parallel.models.transformers_private import processor_class
from hyper_parallel.verify.stock import save_perturbed
from tests.support.data import byte_tokenizer
from tests.support.vision_configs import chat_template
from tests.support.vision_type_settings import SETTINGS, Settings

_VOCABULARY = 401
_SAME_TOKEN = {"boi": "image_start", "vision_start": "image_start", "start_image": "image_start"}
_SAME_TOKEN |= {"eoi": "image_end", "vision_end": "image_end", "end_image": "image_end", "context_image": "image"}
_LITERAL = r"<\|?/?[A-Za-z_][\w▁-]*\|?>"


def save_type(model_type, folder):
    """Write the weights, the tokenizer, the processor and a chat template."""
    own, folder = SETTINGS.get(model_type, Settings()), Path(folder)
    like = own.like or model_type
    kind = processor_class(own.processor_class or PROCESSOR_MAPPING_NAMES[like])
    config = without_dropout(shrink_config(whole_config(model_type)))
    tokenizer, named = _tokenizer(kind, config, own)
    for part in (config, config.get_text_config(decoder=True)):
        part.update(
            {
                name: _VOCABULARY
                for name, size in vars(part).items()
                if size and re.fullmatch("(unpadded_)?vocab_size(_per_layer_input)?", name)
            }
        )
        for name in list(vars(part)):
            if (found := re.fullmatch(r"(\w+_token)_(id|index)", name)) and found[1] in named:
                setattr(part, name, tokenizer.convert_tokens_to_ids(named[found[1]]))
    config.update({name: tokenizer.convert_tokens_to_ids(token) for name, token in own.ids.items()})
    if own.window:
        config.text_config.sliding_window = own.window
    save_perturbed(config, ModelConfig(path=str(folder)), folder, seed=0)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | named | {"extra_special_tokens": named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps(_processor_fields(kind, like, config, own)))
    (folder / "chat_template.jinja").write_text(chat_template("ROLE: ", own.mark.format(**named)))
    return folder


def whole_config(model_type):
    """The default, for small images."""
    own = SETTINGS.get(model_type, Settings())
    fields = default_config(model_type, **own.start).to_dict()
    if tower := fields.get("vision_config"):
        text = fields.get("text_config") or fields
        changes = {"patch_size": 4, "image_size": 16, "out_hidden_size": text.get("hidden_size")}
        tower |= {name: value for name, value in changes.items() if type(tower.get(name)) is int}
    return transformers.CONFIG_MAPPING[model_type].from_dict(merged(fields, own.config))


def _tokenizer(kind, config, own):
    """It has a token for each that the config or the processor's code names, and for each that the code spells."""
    classes = [each for each in kind.__mro__ if each.__module__.startswith("transformers.models.")]
    code = "".join(Path(importlib.util.find_spec(each.__module__).origin).read_text() for each in classes)
    names = {*re.findall(r"""tokenizer(?:\.|, ")(\w+)_token(?:_id)?\b""", code), "image", "video"}
    names |= {found[1] for name in vars(config) if (found := re.fullmatch(r"([a-z]\w*)_token_(?:id|index)", name))}
    names -= {"bos", "eos", "pad", "unk", "add_bos", "add_eos", "num_special", "decoder_start"}
    named = {f"{name}_token": f"<{_SAME_TOKEN.get(name, name)}>" for name in sorted(names)} | own.tokens
    named, tokenizer = {name: token for name, token in named.items() if token}, byte_tokenizer()
    spelled = sorted(set(re.findall(_LITERAL, code)))
    tokenizer.add_tokens(
        [*named.values(), *spelled, *own.more_tokens, *(each for each in own.ids.values() if isinstance(each, str))],
        special_tokens=True,
    )
    return tokenizer, named | {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<end>"}


def _processor_fields(kind, like, config, own):
    fields = {"processor_class": kind.__name__}
    attributes, arguments = kind.get_attributes(), inspect.signature(kind.__init__).parameters
    backends = IMAGE_PROCESSOR_MAPPING_NAMES[like]
    pixels = getattr(transformers, backends.get("pil") or backends["torchvision"])().to_dict()
    fields["image_processor"] = {"image_processor_type": pixels["image_processor_type"]} | _small(pixels, config)
    if "video_processor" in attributes:
        fields["video_processor"] = {"video_processor_type": _video_processor(like)}
    if "feature_extractor" in attributes:
        fields["feature_extractor"] = {
            "feature_extractor_type": FEATURE_EXTRACTOR_MAPPING_NAMES.get(like, "WhisperFeatureExtractor")
        }
    if "patch_size" in arguments:
        fields["patch_size"] = 4
    fields["image_processor"] |= own.pixels
    return fields | own.processor


def _video_processor(model_type):
    names = VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type) or "Qwen2VLVideoProcessor"
    return names if isinstance(names, str) else names["torchvision"]


def _small(pixels, config):
    """Patches of 4 pixels, and images of 16, or of up to 16 tokens where their size is free."""
    tower, small = getattr(config, "vision_config", None), {}
    for name in {"size", "crop_size"} & pixels.keys():
        small[name] = dict.fromkeys(pixels[name] or (), 16) or None
    if "patch_size" in pixels:
        small["patch_size"] = 4
    if "merge_size" in pixels:
        small["size"] = {"shortest_edge": 128, "longest_edge": 1024}
        small["temporal_patch_size"] = getattr(tower, "temporal_patch_size", pixels.get("temporal_patch_size", 1))
    return small
