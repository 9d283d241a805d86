"""The families of `vision.py`: each one's config, processor, special tokens and chat template."""

from typing import NamedTuple

from tests.support import published_configs as published


class Family(NamedTuple):
    config: dict
    processor: dict
    """The content of `processor_config.json`."""
    tokens: dict
    """By their names in `published_configs.TOKENS`, whose ids they take. Others follow those."""
    template: str
    attributes: dict = {}  # noqa: RUF012
    """The tokenizer's attributes that name a token, with its key in `tokens`."""


def chat_template(turn, image, video="", start="{{ bos_token }}", strings=True):
    """`turn` opens one. Without `strings`, a content that is not a list of parts gives nothing."""
    parts = (
        "{% for part in message['content'] %}"
        f"{{% if part['type'] == 'image' %}}{image}{{% elif part['type'] == 'video' %}}{video}"
        "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}"
    )
    if strings:
        parts = "{% if message['content'] is string %}{{ message['content'] }}{% else %}" + parts + "{% endif %}"
    return (
        start
        + "{% for message in messages %}"
        + turn.replace("ROLE", "{{ message['role'] }}")
        + parts
        + "<end>{% endfor %}{% if add_generation_prompt %}"
        + turn.replace("ROLE", "assistant")
        + "{% endif %}"
    )


def _changed(config, **sections):
    return config | {name: config[name] | fields for name, fields in sections.items()}


_IDS = published.TOKENS
_TEXT = {
    "vocab_size": published.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": _IDS["pad"],
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


def _qwen(config):
    pixels = {
        "size": {"shortest_edge": 64, "longest_edge": 2304},
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    return Family(
        config,
        {
            "processor_class": "Qwen3VLProcessor",
            "image_processor": pixels | {"image_processor_type": "Qwen2VLImageProcessor"},
            "video_processor": pixels | {"video_processor_type": "Qwen3VLVideoProcessor"},
        },
        {
            "image": "<|image_pad|>",
            "video": "<|video_pad|>",
            "image_start": "<|vision_start|>",
            "image_end": "<|vision_end|>",
        },
        chat_template(
            "ROLE:\n",
            "<|vision_start|><|image_pad|><|vision_end|>",
            "<|vision_start|><|video_pad|><|vision_end|>",
            start="",
        ),
    )


def _deepstack(config):
    """Features join after the first two blocks of three."""
    tower = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
    return _changed(config, vision_config=tower, text_config={"num_hidden_layers": 3})


def _gemma4(config):
    """70 is the fewest tokens that its processor takes as an image's limit."""
    pixels = {"patch_size": 4, "max_soft_tokens": 70}
    return Family(
        _changed(config, vision_config={"position_embedding_size": 256, "num_hidden_layers": 2}),
        {
            "processor_class": "Gemma4Processor",
            "image_seq_length": 70,
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "sampling_rate": 16000},
            "image_processor": pixels | {"image_processor_type": "Gemma4ImageProcessor"},
            "video_processor": pixels | {"video_processor_type": "Gemma4VideoProcessor"},
        },
        {
            "image": "<|image|>",
            "video": "<|video|>",
            "audio": "<|audio|>",
            "image_start": "<|image>",
            "image_end": "<image|>",
            "boa": "<|audio>",
            "eoa": "<audio|>",
        },
        chat_template("ROLE\n", "<|image|>", "<|video|>"),
        {
            "image_token": "image",
            "boi_token": "image_start",
            "eoi_token": "image_end",
            "audio_token": "audio",
            "boa_token": "boa",
            "eoa_token": "eoa",
        },
    )


_GEMMA3 = Family(
    {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": _TEXT
        | {
            "model_type": "gemma3_text",
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 8,
            "query_pre_attn_scalar": 16,
        },
        "vision_config": _TOWER | {"model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        "image_token_index": _IDS["image"],
        "boi_token_index": _IDS["image_start"],
        "eoi_token_index": _IDS["image_end"],
    },
    {
        "processor_class": "Gemma3Processor",
        "image_seq_length": 9,
        "image_processor": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
    },
    {"image": "<image_soft_token>", "image_start": "<start_of_image>", "image_end": "<end_of_image>"},
    chat_template("ROLE\n", "<start_of_image>"),
    {"image_token": "image", "boi_token": "image_start", "eoi_token": "image_end"},
)
_MISTRAL3 = Family(
    _changed(published.MISTRAL3, vision_config={"image_size": 40}) | {"tie_word_embeddings": False},
    {
        "processor_class": "PixtralProcessor",
        "patch_size": 4,
        "spatial_merge_size": 2,
        "image_processor": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 4,
            "size": {"longest_edge": 40},
        },
    },
    {"image": "[IMG]", "image_start": "[IMG_BREAK]", "image_end": "[IMG_END]"},
    chat_template("[ROLE]", "[IMG]"),
)
_LLAVA = Family(
    {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "text_config": _TEXT | {"model_type": "llama"},
        # It reads the last block but one, so the last block and the norm after it get no gradient.
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": 12, "num_hidden_layers": 3},
        "image_token_index": _IDS["image"],
        "image_seq_length": 9,
    },
    {
        "processor_class": "LlavaProcessor",
        "patch_size": 4,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
        "image_processor": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 12},
            "crop_size": {"height": 12, "width": 12},
        },
    },
    {"image": "<image>"},
    chat_template("ROLE: ", "<image>{{ '\\n' }}", start="", strings=False),
    {"image_token": "image"},
)
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_SMOLVLM = Family(
    {
        "architectures": ["SmolVLMForConditionalGeneration"],
        "model_type": "smolvlm",
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"image_size": 16},
        "scale_factor": 2,
        "image_token_id": _IDS["image"],
        "pad_token_id": _IDS["pad"],
    },
    {
        "processor_class": "SmolVLMProcessor",
        "image_seq_len": 4,
        "image_processor": _TILES | {"image_processor_type": "SmolVLMImageProcessor"},
        "video_processor": _TILES | {"video_processor_type": "SmolVLMVideoProcessor"},
    },
    {"image": "<image>", "image_start": "<fake_token_around_image>", "image_end": "<global-img>"}
    | {f"tile{row}{column}": f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)},
    chat_template("ROLE: ", "<image>", "<video>", strings=False),
    {"image_token": "image", "fake_image_token": "image_start", "global_image_token": "image_end"},
)

FAMILIES = {
    "qwen3_vl": _qwen(_deepstack(published.QWEN3_VL)),
    "qwen3_vl_moe": _qwen(_deepstack(published.QWEN3_VL_MOE)),
    "qwen3_5": _qwen(published.QWEN3_5),
    "qwen3_5_moe": _qwen(published.QWEN3_5_MOE),
    "gemma3": _GEMMA3,
    "gemma4": _gemma4(published.GEMMA4),
    "gemma4_moe": _gemma4(published.GEMMA4_MOE),
    "mistral3": _MISTRAL3,
    "llava": _LLAVA,
    "smolvlm": _SMOLVLM,
}
