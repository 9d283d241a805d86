"""What the defaults of a type's config and processor lack, to fit each other on small images."""

from typing import NamedTuple


class Settings(NamedTuple):
    like: str | None = None
    """The type whose processor it takes, if transformers lists none for its own."""
    processor_class: str | None = None
    start: dict = {}  # noqa: RUF012
    """Arguments without which the config class has no default."""
    config: dict = {}  # noqa: RUF012
    processor: dict = {}  # noqa: RUF012
    pixels: dict = {}  # noqa: RUF012
    """Of the image processor."""
    tokens: dict = {}  # noqa: RUF012
    """Those that the processor spells itself, by the attribute that names them."""
    ids: dict = {}  # noqa: RUF012
    """Other fields of the config that hold a token's id, with that token."""
    window: int | None = None
    """The sliding window, where the default has none or an image must fit it."""
    more_tokens: tuple = ()
    mark: str = "{image_token}"
    """What the chat template writes for an image."""


def _tower(**fields):
    return {"vision_config": fields}


def _rope(*sections):
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}


_QWEN = Settings(mark="<image_start>{image_token}<image_end>")
_CLIP = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
_ANY_RESOLUTION = Settings(config=_GRIDS, processor=_CLIP, pixels=_GRIDS)
_GEMMA3 = Settings(config={"mm_tokens_per_image": 4}, processor={"image_seq_length": 4}, mark="{boi_token}")
_PIXTRAL = Settings(
    config=_tower(image_size=32),
    processor={"spatial_merge_size": 2},
    pixels={"size": {"longest_edge": 32}},
    tokens={"image_token": "[IMG]"},
    more_tokens=("[IMG_BREAK]", "[IMG_END]"),
)
_IDEFICS3 = Settings(
    processor={"image_seq_len": 4},
    pixels={"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    more_tokens=tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)
_ROWS_AND_COLUMNS = tuple(f"<|img_row_{row}_col_{column}|>" for row in (1, 2) for column in (1, 2))
_VISION_START = {"vision_start_token_id": "<image_start>"}
_PROJECTOR = {"projector_hidden_size": 64}
_QUERIES = Settings(
    processor={"num_query_tokens": 32}, tokens={"image_token": None}, ids={"image_token_index": "<image>"}, mark=""
)
_TILES = {"crop_to_patches": True, "max_patches": 2}
_INTERNVL = Settings(
    config=_tower(image_size=[16, 16], patch_size=[4, 4]), processor={"image_seq_length": 4}, pixels=_TILES
)
_GLM = _QWEN._replace(like="glm4v")

_LIKE_QWEN = (
    "exaone4_5 glm46v glm4v glm5_next hy_v4_vl lfm3_vl qwen2_5_vl qwen3_5 "
    "qwen3_5_moe qwen3_vl qwen4 qwen4_exp qwen4_moe"
)

SETTINGS = {
    **dict.fromkeys(_LIKE_QWEN.split(), _QWEN),
    **dict.fromkeys(["cosmos3_omni", "qwen3_vl_moe"], _QWEN._replace(like="qwen3_vl")),
    **dict.fromkeys(["glm4v_moe", "glm_ocr"], _GLM),
    "glmga": _QWEN._replace(processor_class="Glm46VProcessor"),
    **dict.fromkeys(["llava", "vipllava", "video_llava"], Settings(processor=_CLIP)),
    **dict.fromkeys(["llava_next", "llava_next_video"], _ANY_RESOLUTION),
    "llava_onevision": _ANY_RESOLUTION._replace(
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"}
    ),
    **dict.fromkeys(["gemma3", "shieldgemma2", "t5gemma2"], _GEMMA3),
    **dict.fromkeys(["mistral3", "mistral_large4"], _PIXTRAL),
    "lighton_ocr": _PIXTRAL._replace(tokens={}),
    **dict.fromkeys(["idefics3", "smolvlm"], _IDEFICS3),
    **dict.fromkeys(["internvl", "qianfan_ocr"], _INTERNVL),
    "deepseek_vl": Settings(processor={"num_image_tokens": 16}, pixels={"min_size": 4}),
    "idefics2": Settings(
        config={"perceiver_config": {"resampler_n_latents": 4}},
        processor={"image_seq_len": 4},
        pixels={"size": {"shortest_edge": 8, "longest_edge": 16}},
    ),
    "paligemma": Settings(pixels={"image_seq_length": 16}),
    "aria": Settings(
        config=_tower(image_size=980, patch_size=140) | {"projector_patch_to_query_dict": {49: 4}},
        processor={"size_conversion": {980: 4}},
    ),
    "aya_vision": Settings(
        config=_tower(num_attention_heads=16),
        processor={"patch_size": 8, "img_size": 16, "image_token": "<mark>"},
        pixels=_TILES,
        tokens={"image_token": "<|IMG_PATCH|>"},
        more_tokens=("<mark>",),
        mark="<mark>",
    ),
    "cohere_compass": _QWEN._replace(
        start={"text_config": {"rope_parameters": {"full_attention": _rope(24, 20, 20)}}},
        tokens={"image_token": "<|IMAGE_PAD|>", "video_token": "<|VIDEO_PAD|>"},
    ),
    "cosmos3_edge": _QWEN._replace(processor={"return_mm_token_type_ids": True}),
    "deepseek_vl_hybrid": Settings(
        config={"high_res_vision_config": {"image_size": 64, "patch_size": 4}},
        processor={"num_image_tokens": 16},
        pixels={"min_size": 4, "high_res_size": {"height": 64, "width": 64}},
    ),
    "dots3_note": _QWEN._replace(
        start={
            "vision_config": {
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "mlp_layer_types": ["dense", "sparse"],
                "per_layer_config": {},
            }
        },
        tokens={"image_token": "<|imgpad|>"},
        pixels={"temporal_patch_size": 1},
    ),
    "ernie4_5_vl_moe": _QWEN._replace(config={"text_config": {"rope_parameters": _rope(22, 22, 20)}}),
    "fuyu": Settings(
        config={"patch_size": 4},
        pixels={"patch_size": {"height": 4, "width": 4}},
        tokens={"image_token": "|SPEAKER|"},
        more_tokens=("|NEWLINE|", "<0x04>"),
        mark="",
    ),
    "gemma4": Settings(start={"vision_config": {}}, pixels={"max_soft_tokens": 70}),
    "granite4_vision": _ANY_RESOLUTION._replace(
        config=_GRIDS | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]},
        processor=_CLIP | {"downsample_rate": "1/2"},
    ),
    "granite_docling": _IDEFICS3._replace(config=_tower(scale_factor=2), pixels={"max_patches": 2}),
    "janus": Settings(
        config=_tower(projection_dim=4096)
        | {
            "vq_config": {
                "num_embeddings": 16,
                "latent_channels": 32,
                "projection_dim": 32,
                "image_token_embed_dim": 32,
            }
        },
        processor={"num_image_tokens": 16},
        pixels={"min_size": 4},
    ),
    "llava_onevision1_5": _QWEN._replace(pixels={"temporal_patch_size": 1}),
    "ovis2": Settings(
        config={"hidden_size": 4096},
        processor={"image_seq_length": 16},
        tokens={"image_token": "<IMG_ATOM>"},
        ids={"visual_indicator_token_ids": ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]},
        mark="<image>",
    ),
    "paddleocr_vl": _QWEN._replace(config={"text_config": {"rope_parameters": _rope(16, 24, 24)}}),
    "qwen2_vl": _QWEN._replace(config=_tower(hidden_size=8192)),
    "got_ocr2": Settings(
        config=_tower(image_size=256),
        pixels={"size": {"height": 256, "width": 256}},
        tokens={"image_token": "<imgpad>"},
    ),
    "chameleon": Settings(start={"vocabulary_map": {"<image>": 250}}),
    "emu3": Settings(start={"vocabulary_map": {"<image>": 250}}),
    **dict.fromkeys(
        ["minicpmv4_6", "minicpmv4_7"],
        Settings(config={"patch_size": 4}, pixels={"scale_resolution": 32, "max_slice_nums": 2}),
    ),
    "minicpm_ocr": Settings(pixels={"scale_resolution": 32, "max_slice_nums": 2}),
    "hunyuan_vl": _QWEN._replace(config=_tower(max_image_size=64)),
    "fast_vlm": Settings(like="llava"),
    "cohere2_vision": Settings(pixels={"patch_size": 2, "max_patches": 2}),
    "gemma4_unified": Settings(start={"vision_config": {}}, window=72, pixels={"max_soft_tokens": 70}),
    "kimi_k25": _QWEN._replace(pixels={"size": {"max_height": 8, "max_width": 8}, "max_patches": 64}),
    "lfm2_vl": Settings(
        pixels={
            "encoder_patch_size": 4,
            "tile_size": 32,
            "min_image_tokens": 4,
            "max_image_tokens": 16,
            "max_tiles": 2,
        },
        more_tokens=_ROWS_AND_COLUMNS,
    ),
    "llama4": Settings(
        config=_tower(intermediate_size=3072, vision_output_dim=4096),
        pixels={"max_patches": 2},
        tokens={"image_token": "<|patch|>"},
        mark="<|image|>",
    ),
    "minimax_m3_vl": Settings(
        tokens={"image_token": "]<]image[>[", "video_token": "]<]video[>["},
        more_tokens=("]<]start of image[>[", "]<]end of image[>["),
    ),
    **dict.fromkeys(
        ["muse_glimmer", "muse_spark"],
        Settings(config=_PROJECTOR, pixels={"size": None, "max_image_tokens": 16}, tokens={"image_token": "<|patch|>"}),
    ),
    **dict.fromkeys(["inkling2", "inkling2_loop"], Settings(pixels={"size": {"height": 8, "width": 8}})),
    "step3p7": Settings(
        config=_tower(image_size=112, patch_size=14, max_position_embeddings=64),
        pixels={"size": {"height": 112, "width": 112}, "patch_size": 56},
        tokens={"image_token": "<im_patch>"},
        window=8,
    ),
    **dict.fromkeys(
        ["molmo2", "molmo3"],
        Settings(
            config=_tower(image_size=[16, 16], num_position_embeddings=16)
            | {"adapter_config": {"text_hidden_size": 4096}},
            pixels={"overlap_margins": [1, 1], "max_crops": 2},
            tokens={"image_patch_token": "<im_patch>"},
            ids={"image_patch_id": "<im_patch>"},
        ),
    ),
    "nemotron_h_omni": Settings(
        config=_tower(patch_dim=48, video_patch_dim=96, max_img_size=64) | _PROJECTOR,
        pixels={"min_num_patches": 16, "max_num_patches": 64},
    ),
    "deepseek_ocr2": Settings(start={"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}}),
    "blip-2": _QUERIES,
    "instructblip": _QUERIES,
    "mllama": Settings(config=_tower(intermediate_layers_indices=[1], vision_output_dim=2560)),
    "qwen2_5_omni_thinker": _QWEN._replace(
        like="qwen2_5_vl", processor_class="Qwen2_5OmniProcessor", ids=_VISION_START
    ),
    "qwen3_omni_moe_thinker": _QWEN._replace(
        like="qwen2_5_vl", processor_class="Qwen3OmniMoeProcessor", ids=_VISION_START
    ),
    "kosmos-2": Settings(processor_class="Kosmos2Processor"),
    "kosmos-2.5": Settings(processor_class="Kosmos2_5Processor"),
}
