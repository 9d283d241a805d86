from pathlib import Path

import pytest
import torch
import transformers as hf

from hyper_parallel.errors import ModelError
from hyper_parallel.models.analysis.probe import probe
from hyper_parallel.models.building.shrink import VOCABULARY, default_config, shrink_config, without_dropout
from hyper_parallel.platform import get_platform
from tests.support.published import publish

CONFIGS = {
    "llama-70b": hf.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        bos_token_id=128000,
        eos_token_id=[128001, 128009],
        pad_token_id=128001,
        max_position_embeddings=131072,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "gemma2": hf.Gemma2Config(),
    "qwen3-moe": hf.Qwen3MoeConfig(decoder_sparse_step=4),
    "deepseek-v3": hf.DeepseekV3Config(),
    "gpt2": hf.GPT2Config(),
    "jamba": hf.JambaConfig(),
    "partial-rope": hf.PhiConfig(hidden_size=2560, partial_rotary_factor=0.4),
    "long-rope": hf.Phi3Config(
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    ),
}


def build(config: hf.PreTrainedConfig) -> hf.PreTrainedModel:
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_small_model_keeps_its_heads_trains_and_reloads(name: str, tmp_path: Path) -> None:
    config = CONFIGS[name]
    before = config.to_dict()
    small = without_dropout(shrink_config(config))
    assert config.to_dict() == before
    for field in ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings", "hidden_act"):
        assert getattr(small, field, None) == getattr(config, field, None)
    with torch.device("meta"):
        assert build(small).num_parameters() < 10_000_000

    model = build(small).train()
    tokens = torch.randint(VOCABULARY, (1, 128))
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    assert output.loss.isfinite()

    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(input_ids=tokens, use_cache=False).logits, output.logits)


def test_depth_width_and_vocabulary_are_cut() -> None:
    small = shrink_config(CONFIGS["llama-70b"])
    assert (small.num_hidden_layers, small.head_dim, small.hidden_size, small.vocab_size) == (2, 8, 512, VOCABULARY)
    assert small.rope_parameters == CONFIGS["llama-70b"].rope_parameters
    assert (small.bos_token_id, small.eos_token_id, small.pad_token_id) == (249, [250, 248], 250)


@pytest.mark.parametrize("width", [28672, 1536, 1000])
def test_the_same_degrees_divide_the_feed_forward_width(width: int) -> None:
    small = shrink_config(hf.LlamaConfig(intermediate_size=width)).intermediate_size
    assert small <= 64
    assert small % 4 == 0
    assert all(small % degree == 0 for degree in (2, 3, 8, 16) if width % degree == 0)


def test_short_rows_exercise_the_sliding_window() -> None:
    small = shrink_config(CONFIGS["gemma2"])
    assert small.layer_types == ["sliding_attention", "full_attention"]
    assert (small.sliding_window, small.attn_logit_softcapping, small.final_logit_softcapping) == (8, 50.0, 30.0)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_a_dense_block_and_a_sparse_block_are_kept(name: str) -> None:
    with torch.device("meta"):
        blocks = build(shrink_config(CONFIGS[name])).model.layers
    assert [hasattr(block.mlp, "experts") for block in blocks] == [False, True]


def test_grouped_routing_still_has_a_choice() -> None:
    small = shrink_config(CONFIGS["deepseek-v3"])
    assert (small.n_routed_experts, small.n_group, small.topk_group, small.num_experts_per_tok) == (16, 8, 4, 4)


def test_a_hybrid_keeps_one_block_of_each_kind() -> None:
    small = shrink_config(CONFIGS["jamba"])
    assert small.layers_block_type == ["mamba", "mamba", "attention"]
    assert small.layers_num_experts == [1, 16, 1]
    assert shrink_config(hf.RecurrentGemmaConfig()).block_types == ["recurrent", "attention"]


@pytest.mark.parametrize(
    ("model_type", "kinds"),
    [
        ("lfm2", {"Lfm2ShortConv", "Lfm2Attention"}),
        ("lfm2_moe", {"Lfm2MoeShortConv", "Lfm2MoeAttention", "Lfm2MoeMLP", "Lfm2MoeExperts"}),
        ("bamba", {"BambaMixer", "BambaAttention"}),
        ("granitemoehybrid", {"GraniteMoeHybridMambaLayer", "GraniteMoeHybridAttention"}),
        ("gemma4_text", {"Gemma4TextMLP", "Gemma4TextExperts"}),
    ],
)
def test_a_small_default_model_has_the_layers_of_the_published_ones(model_type: str, kinds: set[str]) -> None:
    with torch.device("meta"):
        model = build(shrink_config(default_config(model_type)))
    assert kinds <= {type(module).__name__ for module in model.modules()}


def test_sub_configs_shrink_and_lose_their_dropout() -> None:
    config = hf.Gemma3Config(text_config={"attention_dropout": 0.1})
    small = shrink_config(config)
    assert (small.text_config.num_hidden_layers, small.vision_config.num_hidden_layers) == (2, 2)
    assert small.image_token_index < small.text_config.vocab_size
    assert without_dropout(config).text_config.attention_dropout == 0
    assert config.text_config.attention_dropout == 0.1


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "ministral3", "deepseek_v3", "nemotron_h"])
def test_a_released_config_keeps_its_class_and_its_quantisation(family: str, tmp_path: Path) -> None:
    config = hf.AutoConfig.from_pretrained(publish(family, tmp_path))
    small = shrink_config(config)
    assert small.to_dict().get("quantization_config") == config.to_dict().get("quantization_config")
    model = getattr(hf, small.architectures[0])(small).float()
    assert model(input_ids=torch.arange(20)[None], use_cache=False).logits.shape == (1, 20, VOCABULARY)


def test_a_tower_still_fits_the_language_model() -> None:
    small = shrink_config(hf.Qwen3VLConfig(vision_config={"out_hidden_size": 4096}))
    assert small.vision_config.out_hidden_size == small.text_config.hidden_size
    assert max(small.vision_config.deepstack_visual_indexes) < small.vision_config.depth
    assert sum(small.text_config.rope_parameters["mrope_section"]) == small.text_config.head_dim // 2


def test_blocks_that_loop_or_read_others_still_do() -> None:
    if not {"dory", "kolibri1_1"} <= set(hf.CONFIG_MAPPING.keys()):
        pytest.skip("needs a newer transformers")
    small = shrink_config(default_config("dory"))
    assert (small.n_input_layers, small.n_recurrent_layers, small.n_output_layers) == (2, 2, 2)
    assert {"store", "reuse"} <= set(shrink_config(default_config("kolibri1_1")).kv_sharing_modes)


@pytest.mark.parametrize("model_type", ["git", "reformer"])
def test_a_small_model_that_cannot_train_on_any_text_is_refused(model_type: str) -> None:
    model = build(shrink_config(default_config(model_type)))
    with pytest.raises(ModelError, match="its own forward fails on a row of 12 tokens of text"):
        probe(model, get_platform("cpu"))


def test_router_noise_is_removed() -> None:
    assert without_dropout(hf.MixtralConfig(router_jitter_noise=0.1)).router_jitter_noise == 0


def test_a_rejection_gives_the_reason() -> None:
    class WideConfig(hf.PreTrainedConfig):
        def __init__(self, hidden_size: int = 4096, **kwargs: object) -> None:
            if hidden_size < 4096:
                raise ValueError("Too narrow.")
            super().__init__(hidden_size=hidden_size, **kwargs)

    with pytest.raises(ModelError, match="WideConfig cannot be shrunk: Too narrow"):
        shrink_config(WideConfig())


def test_default_configs_are_usable_decoders() -> None:
    assert default_config("bert").is_decoder
    assert default_config("deepseek_v2").num_experts_per_tok
    with pytest.raises(ModelError, match="no default config"):
        default_config("no-such-model")
