"""The config and processor files of `published.py`: each release's fields in its own spelling, at small sizes."""

VOCABULARY = 320
# They follow the byte tokenizer's 259 tokens.
TOKENS = {
    name: 259 + index
    for index, name in enumerate(["pad", "image", "video", "audio", "image_start", "image_end", "boa", "eoa"])
}

_ENDS = {"bos_token_id": 0, "eos_token_id": 1}
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "use_cache": True,
}
_DECODER = _TEXT | {"head_dim": 32, "intermediate_size": 128, "hidden_act": "silu", "rms_norm_eps": 1e-5}


def _without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def _qwen(architecture, model_type, text, deepstack, tied=False):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "text_config": text | {"model_type": f"{model_type}_text"},
        "vision_config": {
            "model_type": model_type,
            "deepstack_visual_indexes": deepstack,
            "depth": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": 32,
            "in_channels": 3,
            "initializer_range": 0.02,
            "intermediate_size": 48,
            "num_heads": 2,
            "num_position_embeddings": 16,
            "out_hidden_size": 64,
            "patch_size": 4,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
        "image_token_id": TOKENS["image"],
        "video_token_id": TOKENS["video"],
        "vision_start_token_id": TOKENS["image_start"],
        "vision_end_token_id": TOKENS["image_end"],
        "tie_word_embeddings": tied,
        "transformers_version": "4.57.0.dev0",
    }


_QWEN = _DECODER | {"attention_bias": False, "dtype": "bfloat16", "max_position_embeddings": 262144}
_QWEN |= {"rms_norm_eps": 1e-6, "eos_token_id": 1}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": []}
_QWEN3_5 = _QWEN | {
    "attn_output_gate": True,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}
QWEN3_5 = _qwen("Qwen3_5ForConditionalGeneration", "qwen3_5", _QWEN3_5 | {"tie_word_embeddings": True}, [], tied=True)
QWEN3_5_MOE = _qwen(
    "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe",
    _without(_QWEN3_5, "intermediate_size")
    | _QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 48, "router_aux_loss_coef": 0.001},
    [],
)
_QWEN3_VL = _QWEN | {
    "bos_token_id": 0,
    "rope_scaling": {"mrope_interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default"},
    "rope_theta": 5000000,
}
QWEN3_VL = _qwen("Qwen3VLForConditionalGeneration", "qwen3_vl", _QWEN3_VL, [0])
QWEN3_VL_MOE = _qwen(
    "Qwen3VLMoeForConditionalGeneration",
    "qwen3_vl_moe",
    _QWEN3_VL | _QWEN_EXPERTS | {"decoder_sparse_step": 1, "norm_topk_prob": True},
    [0],
)
_QWEN_PIXELS = {
    "size": {"longest_edge": 4096, "shortest_edge": 64},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
}
QWEN_PROCESSOR = {
    "preprocessor_config.json": _QWEN_PIXELS | {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": _QWEN_PIXELS | {"video_processor_type": "Qwen3VLVideoProcessor"},
}

_GEMMA4_TEXT = (
    _without(_DECODER, "hidden_act")
    | _ENDS
    | {
        "model_type": "gemma4_text",
        "attention_bias": False,
        "attention_k_eq_v": False,
        "dtype": "bfloat16",
        "enable_moe_block": False,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 32,
        "head_dim": 16,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "max_position_embeddings": 131072,
        "num_experts": None,
        "num_global_key_value_heads": None,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "pad_token_id": TOKENS["pad"],
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
            "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
        },
        "sliding_window": 8,
        "tie_word_embeddings": True,
        "top_k_experts": None,
        "use_bidirectional_attention": None,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCABULARY,
    }
)
_GEMMA4_VISION = {
    "model_type": "gemma4_vision",
    "default_output_length": 280,
    "dtype": "bfloat16",
    "global_head_dim": 16,
    "head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "patch_size": 4,
    "pooling_kernel_size": 3,
    "position_embedding_size": 64,
    "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
    "standardize": False,
    "use_clipped_linears": True,
}
GEMMA4 = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "text_config": _GEMMA4_TEXT,
    "vision_config": _GEMMA4_VISION,
    "audio_config": {
        "model_type": "gemma4_audio",
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
        "conv_kernel_size": 5,
        "dtype": "bfloat16",
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "output_proj_dims": 48,
        "subsampling_conv_channels": [16, 4],
        "use_clipped_linears": True,
    },
    "audio_token_id": TOKENS["audio"],
    "boa_token_id": TOKENS["boa"],
    "boi_token_id": TOKENS["image_start"],
    "eoa_token_id": TOKENS["eoa"],
    "eoa_token_index": TOKENS["eoa"],
    "eoi_token_id": TOKENS["image_end"],
    "eos_token_id": [1, 2],
    "image_token_id": TOKENS["image"],
    "video_token_id": TOKENS["video"],
    "dtype": "bfloat16",
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
    "transformers_version": "5.5.0.dev0",
    "vision_soft_tokens_per_image": 280,
}
GEMMA4_MOE = GEMMA4 | {
    "text_config": _GEMMA4_TEXT
    | {
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
        "moe_intermediate_size": 48,
        "num_experts": 4,
        "num_global_key_value_heads": 2,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 0,
        "top_k_experts": 2,
        "use_bidirectional_attention": "vision",
        "use_double_wide_mlp": False,
    },
    "vision_config": _GEMMA4_VISION | {"standardize": True, "use_clipped_linears": False},
    "audio_config": None,
}
GEMMA4_PROCESSOR = {
    "processor_config.json": {
        "processor_class": "Gemma4Processor",
        "image_seq_length": 280,
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "sampling_rate": 16000},
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "patch_size": 4},
    }
}

_PIXTRAL = {
    "model_type": "pixtral",
    "attention_dropout": 0.0,
    "head_dim": 16,
    "hidden_act": "silu",
    "hidden_size": 32,
    "image_size": 32,
    "initializer_range": 0.02,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_channels": 3,
    "num_hidden_layers": 2,
    "patch_size": 4,
}
_MISTRAL3 = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "model_type": "mistral3",
    "image_token_index": TOKENS["image"],
    "multimodal_projector_bias": False,
    "projector_hidden_act": "gelu",
    "spatial_merge_size": 2,
    "vision_feature_layer": -1,
}
MISTRAL3 = _MISTRAL3 | {
    "text_config": _DECODER
    | {"model_type": "mistral", "max_position_embeddings": 131072, "rope_theta": 1000000000.0, "sliding_window": None},
    "vision_config": _PIXTRAL | {"rope_theta": 10000.0},
    "torch_dtype": "bfloat16",
    "transformers_version": "4.50.0.dev0",
}
MINISTRAL3 = _MISTRAL3 | {
    "text_config": _DECODER
    | {
        "model_type": "ministral3",
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 16.0,
            "llama_4_scaling_beta": 0.1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16384,
            "rope_theta": 1000000.0,
            "rope_type": "yarn",
            "type": "yarn",
        },
        "sliding_window": None,
        "tie_word_embeddings": True,
    },
    "vision_config": _PIXTRAL | {"rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}},
    "dtype": "bfloat16",
    "quantization_config": {
        "activation_scheme": "static",
        "dequantize": False,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        "quant_method": "fp8",
        "weight_block_size": None,
    },
    "transformers_version": "5.0.0.dev0",
}
_PIXTRAL_PIXELS = {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 4, "size": {"longest_edge": 32}}
_PIXTRAL_PROCESSOR = {
    "processor_class": "PixtralProcessor",
    "image_token": "<image>",
    "image_break_token": "<image_start>",
    "image_end_token": "<image_end>",
    "patch_size": 4,
    "spatial_merge_size": 2,
}
MISTRAL3_PROCESSOR = {"preprocessor_config.json": _PIXTRAL_PIXELS, "processor_config.json": _PIXTRAL_PROCESSOR}
MINISTRAL3_PROCESSOR = {"processor_config.json": _PIXTRAL_PROCESSOR | {"image_processor": _PIXTRAL_PIXELS}}

GPT_OSS = _DECODER | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "eos_token_id": 1,
    "experts_per_token": 2,
    "initial_context_length": 4096,
    "layer_types": ["sliding_attention", "full_attention"],
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 2,
    "num_local_experts": 4,
    "output_router_logits": False,
    "pad_token_id": TOKENS["pad"],
    "quantization_config": {
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
        "quant_method": "mxfp4",
    },
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 150000,
    "router_aux_loss_coef": 0.9,
    "sliding_window": 8,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "transformers_version": "4.55.0.dev0",
}

_BIASED_ROUTER = {
    "moe_intermediate_size": 64,
    "n_group": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 2,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "topk_group": 1,
}
DEEPSEEK_V3 = (
    _without(_DECODER, "head_dim")
    | _BIASED_ROUTER
    | _ENDS
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "attention_bias": False,
        "auto_map": {
            "AutoConfig": "configuration_deepseek.DeepseekV3Config",
            "AutoModel": "modeling_deepseek.DeepseekV3Model",
            "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
        },
        "ep_size": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 64,
        "max_position_embeddings": 163840,
        "moe_layer_freq": 1,
        "n_group": 4,
        "n_routed_experts": 8,
        "num_key_value_heads": 4,
        "q_lora_rank": 96,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [32, 32],
        },
        "rms_norm_eps": 1e-6,
        "rope_scaling": {
            "beta_fast": 32,
            "beta_slow": 1,
            "factor": 40,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
            "type": "yarn",
        },
        "rope_theta": 10000,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "torch_dtype": "bfloat16",
        "transformers_version": "4.33.1",
        "v_head_dim": 32,
    }
)
GLM4_MOE = (
    _DECODER
    | _BIASED_ROUTER
    | {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "attention_bias": True,
        "eos_token_id": [1, 2],
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131072,
        "pad_token_id": 1,
        "partial_rotary_factor": 0.5,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "routed_scaling_factor": 1.0,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.54.0",
        "use_qk_norm": False,
    }
)
NEMOTRON_H = (
    _TEXT
    | _BIASED_ROUTER
    | _ENDS
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "attention_bias": False,
        "auto_map": {
            "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
            "AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM",
        },
        "chunk_size": 8,
        "conv_kernel": 4,
        "dtype": "bfloat16",
        "expand": 2,
        "head_dim": 32,
        "hidden_dropout": 0.0,
        "hybrid_override_pattern": "ME*E",
        "intermediate_size": 64,
        "layer_norm_epsilon": 1e-5,
        "mamba_head_dim": 16,
        "mamba_hidden_act": "silu",
        "mamba_num_heads": 8,
        "mamba_proj_bias": False,
        "mamba_ssm_cache_dtype": "float32",
        "max_position_embeddings": 262144,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 128,
        "moe_shared_expert_overlap": False,
        "mtp_hybrid_override_pattern": "*E",
        "n_groups": 2,
        "norm_eps": 1e-5,
        "num_hidden_layers": 4,
        "num_logits_to_keep": 1,
        "pad_token_id": TOKENS["pad"],
        "partial_rotary_factor": 1.0,
        "rescale_prenorm_residual": True,
        "residual_in_fp32": False,
        "rope_theta": 10000,
        "routed_scaling_factor": 5.0,
        "sliding_window": None,
        "ssm_state_size": 8,
        "time_step_floor": 0.0001,
        "time_step_max": 0.1,
        "time_step_min": 0.001,
        "transformers_version": "4.57.6",
        "use_bias": False,
        "use_conv_bias": True,
        "use_mamba_kernels": True,
    }
)

LLAMA_NF4 = (
    _DECODER
    | _ENDS
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "attention_bias": False,
        "hidden_size": 128,
        "intermediate_size": 384,
        "max_position_embeddings": 131072,
        "mlp_bias": False,
        "pad_token_id": TOKENS["pad"],
        "pretraining_tp": 1,
        "quantization_config": {
            "_load_in_4bit": True,
            "_load_in_8bit": False,
            "bnb_4bit_compute_dtype": "bfloat16",
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "llm_int8_enable_fp32_cpu_offload": False,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_skip_modules": None,
            "llm_int8_threshold": 6.0,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "quant_method": "bitsandbytes",
        },
        "rope_scaling": {
            "factor": 8.0,
            "high_freq_factor": 4.0,
            "low_freq_factor": 1.0,
            "original_max_position_embeddings": 8192,
            "rope_type": "llama3",
        },
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.44.2",
        "unsloth_version": "2024.9",
    }
)
