"""Tiny copies of released checkpoints, with the files, config fields, keys and types that their makers publish.

    folder = publish("gpt_oss", tmp_path / "source")
    stock = load(folder)

They are an oracle, so none of the library's code writes them. The fields are in `published_configs.py`.

    qwen3_5       Qwen3.5-4B                     tower, `mtp.`, tied head, fp32 `A_log` and gated norm, odd shard names
    qwen3_5_moe   Qwen3.5-35B-A3B                fused experts, but those under `mtp.` one by one
    gemma4        gemma-4-E2B-it                 two towers, scalar buffers, unused `k_proj` of layers that share keys
    gemma4_moe    gemma-4-26B-A4B-it             experts beside the MLP, keys that are also the values
    mistral3      Mistral-Small-3.1-24B          old key order, `consolidated.safetensors`, a head of its own
    ministral3    Ministral-3-3B-Instruct-2512   fp8 with one scale a tensor, `activation_scale`, tied head
    qwen3_vl      Qwen3-VL-8B-Instruct           `rope_scaling` with sections, `chat_template.json`
    qwen3_vl_moe  Qwen3-VL-30B-A3B-Instruct      fused experts, stored transposed
    gpt_oss       gpt-oss-20b                    mxfp4, no dtype in the config, shards from 0, `original/`
    deepseek_v3   DeepSeek-V3                    fp8 blocks, a last block that is half full, a layer past the last
    glm4_moe      GLM-4.5-Air                    a layer past the last, fp32 correction bias
    nemotron_h    Nemotron-3-Super-120B (BF16)   `backbone.`, `mtp.`, latent experts, layers given as a string
    llama_nf4     unsloth Llama-3.1-8B-bnb-4bit  nf4 with double quantisation

Two things need care. Mistral Small's config leaves out `tie_word_embeddings`, whose default is true, and transformers
unties the head only on finding that the stored one differs. DeepSeek's `kv_a_proj_with_mqa` has 4.5 blocks of rows
(here 2.5), which transformers 5.27 cannot dequantise: it divides the rows by the number of scales. `load` works round
that, and `publish("deepseek_v3", folder, qk_rope_head_dim=32)` has whole blocks.

The layouts follow transformers' `conversion_mapping.py`, ignored keys and conversion scripts, and the configs and key
lists that public projects quote, such as Megatron-Bridge, mbridge and slime. No released file was at hand. These are
from memory, and unconfirmed: which of Qwen3.5's and Nemotron's tensors are fp32, other than the correction bias; that
Ministral's scales are bf16; the configs of Gemma 4, Mistral Small, Qwen3-VL, DeepSeek, GLM and unsloth, beyond the
fields that transformers reads; the names of shards; and the lists of other files, whose contents are stand-ins.
"""

import copy
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support import published_configs as configs
from tests.support.data import byte_tokenizer

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP8 = torch.float8_e4m3fn


def publish(name, folder, quantised=True, **fields):
    """Write a family's release, or without `quantised` the bf16 weights it was made from. `fields` replace its own."""
    family, folder = _FAMILIES[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    fields = family.config | fields
    plain = {key: value for key, value in fields.items() if key != "quantization_config"}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        tensors = family.layout(_random_weights(plain), plain)
    tensors = {key: value if re.search(family.fp32, key) else value.bfloat16() for key, value in tensors.items()}
    if quantised and family.quantise:
        tensors = family.quantise(tensors, fields)
    _write_weights(tensors, folder, family.shards)
    _write_tokenizer(folder, family.files)
    generation = {"bos_token_id": 0, "eos_token_id": [1, 2], "do_sample": True, "temperature": 0.7, "top_p": 0.9}
    files = {"config.json": fields if quantised else plain, "generation_config.json": generation} | family.files
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        if file.endswith(".safetensors"):  # The same model for another runtime, under other keys.
            save_file({content: torch.linspace(-1, 1, 64).bfloat16()}, folder / file)
        else:
            (folder / file).write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return folder


def load(folder, dtype=torch.float32):
    """By the class that its config names, on the CPU, with plain weights. nf4 gives values rounded to bf16."""
    config = transformers.AutoConfig.from_pretrained(folder)
    quantisation = getattr(config, "quantization_config", None) or {}
    method = quantisation.get("quant_method")
    if method in ("fp8", "mxfp4"):
        quantisation["dequantize"] = True
    with tempfile.TemporaryDirectory() as scratch:
        if block := quantisation.get("weight_block_size"):
            folder = _with_a_scale_for_each_row(folder, Path(scratch), block[0])
        model, found = getattr(transformers, config.architectures[0]).from_pretrained(
            folder, config=config, dtype=dtype, device_map="cpu", output_loading_info=True
        )
    assert not found["missing_keys"], found["missing_keys"]
    assert not found["mismatched_keys"], found["mismatched_keys"]
    if method == "bitsandbytes":
        for param in model.dequantize(dtype).parameters():  # transformers leaves the others in their stored type.
            param.data = param.data.to(dtype)
    return model


def stored(folder):
    """Every tensor of the model's own files, by its key."""
    index = Path(folder, "model.safetensors.index.json")
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return {key: value for file in sorted(files) for key, value in load_file(Path(folder, file)).items()}


def _with_a_scale_for_each_row(folder, scratch, block_rows):
    tensors = stored(folder)
    for key in [key for key in tensors if key.endswith("_scale_inv")]:
        rows = len(tensors[key.removesuffix("_scale_inv")])
        tensors[key] = tensors[key].repeat_interleave(block_rows, 0)[:rows]
    _write_weights(tensors, scratch, ())
    for file in Path(folder).glob("*config.json"):
        (scratch / file.name).write_bytes(file.read_bytes())
    return scratch


def _random_weights(fields):
    """Under transformers' own names, in fp32, with no zero or constant tensor."""
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    model = getattr(transformers, fields["architectures"][0])(config)
    tensors = {key: _moved(value.float().clamp(-20, 20)) for key, value in model.state_dict().items()}
    if fields.get("tie_word_embeddings") or fields.get("text_config", {}).get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    return tensors


def _moved(tensor):
    return tensor + 0.1 * torch.randn_like(tensor)


def _write_weights(tensors, folder, shards):
    """Keys are dealt out in turn, so a weight and its scales may be in different files, as they are in releases."""
    files = shards or ("model.safetensors",)
    places = {key: files[index % len(files)] for index, key in enumerate(sorted(tensors))}
    for file in files:
        part = {key: tensors[key].clone(memory_format=torch.contiguous_format) for key in places if places[key] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    if shards:
        index = {"metadata": {"total_size": sum(each.nbytes for each in tensors.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_tokenizer(folder, files):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{name}>" for name in configs.TOKENS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    if "chat_template.jinja" not in files:
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": CHAT_TEMPLATE}, indent=2))


# Layouts: from transformers' names and shapes to the published ones.


def _as_built(tensors, fields):
    return tensors


def _renamed(tensors, *changes):
    for pattern, replacement in changes:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


def _another(tensors, source, target):
    """Tensors like those whose keys start with `source`, with other values."""
    return {target + key.removeprefix(source): _moved(each) for key, each in tensors.items() if key.startswith(source)}


def _expert_by_expert(tensors):
    apart = {}
    for key, value in tensors.items():
        module, _, name = key.rpartition(".")
        if not module.endswith(".experts"):
            apart[key] = value
            continue
        parts = {name: value}
        if name == "gate_up_proj":
            parts = dict(zip(("gate_proj", "up_proj"), value.chunk(2, 1), strict=True))
        apart |= {f"{module}.{n}.{part}.weight": each for part in parts for n, each in enumerate(parts[part])}
    return apart


def _joining(hidden, projection, *norms):
    """What joins the last hidden state and the next token's embedding, before a layer that predicts the token after."""
    shapes = {projection: torch.zeros(hidden, 2 * hidden)} | dict.fromkeys(norms, torch.ones(hidden))
    return {f"{name}.weight": _moved(value) for name, value in shapes.items()}


def _qwen3_5(tensors, fields):
    text = fields["text_config"]
    last = f"model.language_model.layers.{text['num_hidden_layers'] - 1}."
    norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
    layer = _expert_by_expert(_another(tensors, last, "mtp.layers.0."))
    return tensors | layer | _joining(text["hidden_size"], "mtp.fc", *norms)


def _gemma4(tensors, fields):
    text, unused = fields["text_config"], {}
    for layer in range(text["num_hidden_layers"] - text["num_kv_shared_layers"], text["num_hidden_layers"]):
        like = text["layer_types"].index(text["layer_types"][layer])
        for part in ("k_proj", "v_proj", "k_norm"):
            unused |= _another(tensors, *(f"model.language_model.layers.{n}.self_attn.{part}" for n in (like, layer)))
    return tensors | unused


def _mistral3(tensors, fields):
    return _renamed(
        tensors,
        (r"^model\.language_model", "language_model.model"),
        (r"^lm_head", "language_model.lm_head"),
        (r"^model\.", ""),
    )


def _qwen3_vl_moe(tensors, fields):
    return {key: value.mT if ".experts." in key else value for key, value in tensors.items()}


def _with_a_layer_past_the_last(tensors, fields):
    last, past = (f"model.layers.{fields['num_hidden_layers'] + offset}." for offset in (-1, 0))
    names = (past + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
    shared = {
        f"{past}embed_tokens.weight": tensors["model.embed_tokens.weight"],
        f"{past}shared_head.head.weight": tensors["lm_head.weight"],
    }
    return _expert_by_expert(tensors | _another(tensors, last, past) | _joining(fields["hidden_size"], *names) | shared)


def _nemotron_h(tensors, fields):
    names = (f"mtp.layers.{name}" for name in ("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"))
    extra = _joining(fields["hidden_size"], *names)
    for layer, kind in enumerate(fields["mtp_hybrid_override_pattern"]):
        like = fields["hybrid_override_pattern"].index(kind)
        extra |= _another(tensors, f"model.layers.{like}.", f"mtp.layers.{layer}.")
    return _expert_by_expert(_renamed(tensors, (r"^model\.", "backbone.")) | extra)


# Quantised forms, of the bf16 tensors.


def _replaced(tensors, pattern, parts_of):
    """Each tensor whose key matches gives way to its parts, which are named by a suffix."""
    return {
        key + suffix: part
        for key, value in tensors.items()
        for suffix, part in (parts_of(value.float()) if re.search(pattern, key) else {"": value}).items()
    }


def _fp8_blocks(tensors, fields):
    high, wide = fields["quantization_config"]["weight_block_size"]

    def parts_of(weight):
        largest = functional.max_pool2d(weight.abs()[None], (high, wide), ceil_mode=True)[0]
        scales = largest / torch.finfo(_FP8).max
        spread = scales.repeat_interleave(high, 0).repeat_interleave(wide, 1)[: weight.shape[0], : weight.shape[1]]
        return {"": (weight / spread).to(_FP8), "_scale_inv": scales}

    return _replaced(tensors, r"\.(self_attn|mlp)\..*_proj(_with_mqa)?\.weight$", parts_of)


def _fp8_tensors(tensors, fields):
    def parts_of(weight):
        limit = torch.finfo(_FP8).max
        scale = (weight.abs().max() / limit).bfloat16()
        return {"": (weight / scale.float()).clamp(-limit, limit).to(_FP8), "_scale_inv": scale}

    tensors = _replaced(tensors, r"^language_model\..*_proj\.weight$", parts_of)
    scales = {key: value for key, value in tensors.items() if key.endswith("_scale_inv")}
    return tensors | {key.replace("weight_scale_inv", "activation_scale"): 20 * each for key, each in scales.items()}


def _mxfp4(tensors, fields):
    def parts_of(weight):
        """32 inputs share a power of two. Of two neighbours, the first is in a byte's low half."""
        blocks = weight.mT.unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(-1).log2().floor() - 2
        sizes = blocks.abs() / exponents.exp2()[..., None]
        codes = ((sizes[..., None] - _FP4).abs().argmin(-1) + 8 * (blocks < 0)).to(torch.uint8)
        return {"_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, "_scales": (exponents + 127).to(torch.uint8)}

    return _replaced(tensors, r"experts\.(gate_up|down)_proj$", parts_of)


def _nf4(tensors, fields):
    plain = {key: value for key, value in fields.items() if key != "quantization_config"}
    settings = transformers.BitsAndBytesConfig.from_dict(fields["quantization_config"])
    with tempfile.TemporaryDirectory() as scratch:
        _write_weights(tensors, Path(scratch), ())
        Path(scratch, "config.json").write_text(json.dumps(plain))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            scratch, quantization_config=settings, dtype=torch.bfloat16, device_map="cpu"
        )
        model.save_pretrained(Path(scratch, "nf4"))
        return {key: value.clone() for key, value in stored(Path(scratch, "nf4")).items()}


class _Family(NamedTuple):
    config: dict
    layout: Callable = _as_built
    files: dict = {}  # noqa: RUF012
    shards: tuple = ()
    fp32: str = "e_score_correction_bias"
    quantise: Callable | None = None


def _two(pattern, first=1):
    return pattern.format(first), pattern.format(first + 1)


def _own_code(name):
    return dict.fromkeys((f"configuration_{name}.py", f"modeling_{name}.py"), 'raise ImportError("A stand-in.")\n')


_SHARDS = _two("model-{:05}-of-00002.safetensors")
_JINJA = {"chat_template.jinja": CHAT_TEMPLATE}
_TEMPLATE_AS_JSON = {"chat_template.json": {"chat_template": CHAT_TEMPLATE}}
_MISTRAL_FILES = {
    "consolidated.safetensors": "layers.0.attention_norm.weight",
    "params.json": {"dim": 64, "n_layers": 2},
    "tekken.json": {"config": {"version": "v7"}, "vocab": []},
    "SYSTEM_PROMPT.txt": "You are a small model.\n",
}
_QWEN3_5 = {
    "layout": _qwen3_5,
    "files": configs.QWEN_PROCESSOR | _JINJA,
    "shards": _two("model.safetensors-{:05}-of-00002.safetensors"),
    "fp32": r"linear_attn\.(A_log|norm\.weight)",
}
_FAMILIES = {
    "qwen3_5": _Family(configs.QWEN3_5, **_QWEN3_5),
    "qwen3_5_moe": _Family(configs.QWEN3_5_MOE, **_QWEN3_5),
    "gemma4": _Family(configs.GEMMA4, _gemma4, configs.GEMMA4_PROCESSOR | _JINJA),
    "gemma4_moe": _Family(configs.GEMMA4_MOE, _gemma4, configs.GEMMA4_PROCESSOR | _JINJA, _SHARDS),
    "mistral3": _Family(
        configs.MISTRAL3, _mistral3, configs.MISTRAL3_PROCESSOR | _TEMPLATE_AS_JSON | _MISTRAL_FILES, _SHARDS
    ),
    "ministral3": _Family(
        configs.MINISTRAL3, _mistral3, configs.MINISTRAL3_PROCESSOR | _JINJA | _MISTRAL_FILES, quantise=_fp8_tensors
    ),
    "qwen3_vl": _Family(configs.QWEN3_VL, _as_built, configs.QWEN_PROCESSOR | _TEMPLATE_AS_JSON, _SHARDS),
    "qwen3_vl_moe": _Family(configs.QWEN3_VL_MOE, _qwen3_vl_moe, configs.QWEN_PROCESSOR | _TEMPLATE_AS_JSON),
    "gpt_oss": _Family(
        configs.GPT_OSS,
        files=_JINJA | {"original/config.json": {"num_experts": 4}, "original/model.safetensors": "norm.scale"},
        shards=_two("model-{:05}-of-00001.safetensors", first=0),
        quantise=_mxfp4,
    ),
    "deepseek_v3": _Family(
        configs.DEEPSEEK_V3,
        _with_a_layer_past_the_last,
        _own_code("deepseek"),
        _two("model-{:05}-of-000002.safetensors"),
        quantise=_fp8_blocks,
    ),
    "glm4_moe": _Family(configs.GLM4_MOE, _with_a_layer_past_the_last, _JINJA, _SHARDS),
    "nemotron_h": _Family(configs.NEMOTRON_H, _nemotron_h, _JINJA | _own_code("nemotron_h"), _SHARDS),
    "llama_nf4": _Family(configs.LLAMA_NF4, quantise=_nf4),
}
FAMILIES = tuple(_FAMILIES)
QUANTISED = tuple(name for name, family in _FAMILIES.items() if family.quantise)
