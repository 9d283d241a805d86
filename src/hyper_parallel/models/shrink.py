"""A tiny model with the structure of a large one, so that a parallel strategy can be checked in seconds.

Fields are recognised by their names and by how they relate to each other, never by the type of the model.
"""

import copy
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from hyper_parallel.errors import ModelError

Fields = dict[str, Any]

VOCABULARY = 251  # A prime, so every split of it is uneven.
HEAD_WIDTHS = (8, 16, 32)  # The first that the config class accepts is used.

# Kinds of field, as patterns that match the whole name.
_DEPTH = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks|num_layers_per_stack"
_LAYER_INDICES = r"(mlp_only|moe|cross_attention|index)_layers|.*(layers?|attn)_(ids|idxs|indices|indexes)"
_HIDDEN = r"hidden_size|d_model|n_embd|emb_dim"
_HEADS = r"(num_)?(decoder_)?attention_heads|n_heads?|num_heads"
_HEAD_WIDTH = r"(?!mamba).*head_(dim|size)|d_head|dim_head|d_kv|kv_channels|rotary_dim"
_FOLLOWS_HIDDEN = (
    r".*(embed|embedding|embed_proj)_(dim|size)|(attention|out|backbone)_hidden_size|hidden_size_global|lru_width"
    r"|mamba_(d_ssm|d_head|headdim)|(projector|vision|adapter)_(in|out)(put)?_dim"
)
_FEED_FORWARD = r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|[nd]_inner|d_?ff|dim_ff|mlp_dim|feed_forward_size"
_EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts"
_TOP_K = r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts"
_RANDOM = r".*(dropout|pdrop|layerdrop|drop_?path|drop_rate|jitter|noise).*"
_LIMITS = {
    r"(?!audio).*vocab_size(_per_layer_input|_base)?|.*_vocab": VOCABULARY,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention(_window_len)?": 8,
    r"(attention_|mamba_)?chunk_size|.*attn_chunk_length": 8,
    r"(ssm_)?state_size|mamba_(d_state|head_dim)|zero_expert_num|split_ngram_parts": 8,
    r".*rank|hidden_size_per_layer_input|router_hidden_size|moe_latent_size|prompt_mid_dim": 16,
}
# Numbers that divide the blocks into two kinds: (block, depth, *the fields' values) -> its kind.
_BLOCK_RULES: dict[tuple[str, ...], Callable[..., bool]] = {
    **{
        (name,): lambda block, depth, first: block < first
        for name in ("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index")
    },
    ("moe_layer_end_index",): lambda block, depth, last: block <= last,
    ("num_kv_shared_layers",): lambda block, depth, shared: block >= depth - shared,
    **{
        (name,): lambda block, depth, step: step > 0 and (block + 1) % step == 0
        for name in ("decoder_sparse_step", "moe_layer_interval")
    },
    **{
        (f"{name}_layer_period", f"{name}_layer_offset"): lambda block, depth, period, offset: (
            period > 0 and block % period == offset
        )
        for name in ("attn", "expert")
    },
}


def shrink_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A new config with little depth, width and vocabulary, the same heads, and one block of each kind."""
    for head_width in HEAD_WIDTHS:
        try:
            return _shrink(config, head_width, moved_tokens={})
        except Exception as error:  # Config classes validate with errors of many types.
            cause = error
    reason = " ".join(str(cause).split())
    raise ModelError(f"{type(config).__name__} cannot be shrunk: {reason} Use a small config of your own.") from cause


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with no dropout, dropped layers or router noise, so that a forward in training mode repeats."""
    config = copy.deepcopy(config)
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            setattr(config, name, without_dropout(value))
        elif type(value) in (int, float) and re.fullmatch(_RANDOM, name):
            setattr(config, name, type(value)(0))
    return config


def default_config(model_type: str) -> PreTrainedConfig:
    """The default config of a type of model, as a decoder, with values for required fields that have none."""
    try:
        config = AutoConfig.for_model(model_type)
    except Exception as error:
        raise ModelError(f"{model_type} has no default config: {' '.join(str(error).split())}") from error
    if "is_decoder" in vars(config):
        config.is_decoder = True
    return config


def _shrink(config: PreTrainedConfig, head_width: int, moved_tokens: dict[int, int]) -> PreTrainedConfig:
    parts = {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    fields = {name: value for name, value in config.to_dict().items() if name not in parts}
    fields |= _cut_depth(fields)
    overrides = {
        block: _cut_sizes(fields | changes, head_width, like=fields) for block, changes in _overrides(fields).items()
    }
    for block, changes in _overrides(fields).items():
        changes |= {name: overrides[block][name] for name in changes}
    fields = _cut_sizes(fields, head_width, like=fields)
    fields |= _move_tokens(fields, moved_tokens)
    fields |= {name: _shrink(part, head_width, moved_tokens) for name, part in parts.items()}
    # The constructor validates, and recomputes what it derives, just as loading the saved config will.
    return type(config)(**fields, attn_implementation=config._attn_implementation)


def _numbers(fields: Fields, pattern: str) -> dict[str, int]:
    return {name: n for name, n in fields.items() if type(n) is int and n > 0 and re.fullmatch(pattern, name)}


def _first(fields: Fields, *patterns: str) -> int:
    return next((n for pattern in patterns for n in _numbers(fields, pattern).values()), 0)


def _overrides(fields: Fields) -> dict[int, Fields]:
    return {int(block): changes for block, changes in fields.get("per_layer_config", {}).items()}


def _cut_depth(fields: Fields) -> Fields:
    """Keep the first block of each kind, and renumber whatever describes the blocks."""
    depth = _first(fields, "num_hidden_layers", _DEPTH) or len(fields.get("layers_block_type", ()))
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    indices = {name: value for name, value in lists.items() if re.fullmatch(_LAYER_INDICES, name)}
    columns = {
        name: value
        for name, value in lists.items()
        if len(value) == depth and name not in indices and not re.search("token|architectures|multipliers", name)
    }
    rules = {names: rule for names, rule in _BLOCK_RULES.items() if all(_numbers(fields, name) for name in names[:1])}
    overrides = _overrides(fields)

    def ruled(names: tuple[str, ...], block: int) -> bool:
        return rules[names](block, depth, *(fields[name] for name in names))

    def kind(block: int) -> str:
        listed = [column[block] for column in columns.values()] + [block in chosen for chosen in indices.values()]
        return repr((listed, [ruled(names, block) for names in rules], overrides.get(block)))

    kinds = [kind(block) for block in range(depth)]
    kept = [block for block in range(depth) if kinds.index(kinds[block]) == block]
    if len(kept) < 2:
        kept = list(range(min(depth, 2)))
    changes: Fields = {name: len(kept) if n == depth else min(n, 2) for name, n in _numbers(fields, _DEPTH).items()}
    changes |= {name: [column[block] for block in kept] for name, column in columns.items()}
    changes |= {name: [new for new, old in enumerate(kept) if old in chosen] for name, chosen in indices.items()}
    if "per_layer_config" in fields:
        changes["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    for names, rule in rules.items():
        for values in itertools.product(range(len(kept) + 2), repeat=len(names)):
            if all(rule(new, len(kept), *values) == ruled(names, old) for new, old in enumerate(kept)):
                changes |= zip(names, values, strict=True)
                break
    return changes


def _cut_sizes(fields: Fields, head_width: int, like: Fields) -> Fields:
    """`fields` with everything but the depth cut, at the scale that suits the whole model, `like`."""
    small = fields | _cut_widths(fields, head_width, like) | _cut_experts(fields)
    degrees = math.lcm(48, _first(like, _HEADS) or 1)
    for name, value in fields.items():
        if re.fullmatch(_FEED_FORWARD, name):
            small[name] = _each(value, lambda width: _feed_forward(width, degrees))
    for pattern, limit in _LIMITS.items():
        small |= {name: min(n, limit) for name, n in _numbers(fields, pattern).items()}
    if not fields.get("rope_parameters"):  # Scaled rope derives its factors from the length, which costs it nothing.
        small |= dict.fromkeys(_numbers(fields, "max_position_embeddings|n_positions|max_seq_len"), 256)
    return small


def _each(value: Any, change: Callable[[int], int]) -> Any:
    if isinstance(value, list):
        return [_each(item, change) for item in value]
    return change(value) if type(value) is int and value > 0 else value


def _feed_forward(width: int, degrees: int) -> int:
    small = math.lcm(4, math.gcd(width, degrees))  # grouped_mm needs strides of 16 bytes.
    while small < 32:
        small *= 2
    return min(width, small)


def _cut_widths(fields: Fields, head_width: int, like: Fields) -> Fields:
    """Scale by common ratios, so that widths which were equal, or multiples of each other, still are."""
    hidden = _first(like, _HIDDEN)
    if not hidden:
        return {}
    heads = _first(like, "num_attention_heads", "(num_)?decoder_attention_heads", _HEADS) or 4
    head = _first(like, "v_head_dim", "head_dim") or hidden / heads

    def narrow(width: float) -> int:
        return 4 * math.ceil(width * min(1, head_width / head) / 4)

    small_hidden = min(hidden, heads * narrow(hidden / heads))
    small = {name: min(n, narrow(n)) for name, n in _numbers(fields, _HEAD_WIDTH).items()}
    for name, n in _numbers(fields, f"{_HIDDEN}|{_FOLLOWS_HIDDEN}").items():
        scaled, remainder = divmod(n * small_hidden, hidden)
        small[name] = 4 * (scaled // 4 + 1) if remainder else scaled
    if {"qk_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"} <= small.keys():
        small["qk_head_dim"] = small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
    return small


def _cut_experts(fields: Fields) -> Fields:
    experts = _first(fields, _EXPERTS)
    if experts <= 16:
        return {}
    count = max((16, 12), key=lambda n: math.gcd(n, experts))  # Whichever more of the same degrees divide.
    small = dict.fromkeys(_numbers(fields, _EXPERTS), count)
    reachable = count
    for name, groups in _numbers(fields, "n_group|num_expert_group").items():
        small[name] = math.gcd(groups, count // 2)  # A group is scored by its best two experts.
        small["topk_group"] = math.ceil((fields.get("topk_group") or groups) * small[name] / groups)
        reachable = small["topk_group"] * count // small[name]
    # Leave the router a choice.
    return small | {name: min(n, 4, max(1, reachable // 2)) for name, n in _numbers(fields, _TOP_K).items()}


def _move_tokens(fields: Fields, moved: dict[int, int]) -> Fields:
    """Put special tokens at the end of the vocabulary. Sub-configs share `moved`, so that they agree."""

    def move(token: int) -> int:
        return token if token < VOCABULARY // 2 else moved.setdefault(token, VOCABULARY - 1 - len(moved) % 100)

    return {name: _each(value, move) for name, value in fields.items() if re.search("token_(ids?|index)$", name)}
