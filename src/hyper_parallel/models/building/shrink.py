"""A tiny model with the structure of a large one, so that a parallel strategy can be checked in seconds.

Fields are recognised by their names and by how they relate to each other, never by the type of the model.
"""

import copy
import itertools
import math
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from hyper_parallel.errors import ModelError

Fields = dict[str, Any]
Keep = Literal["heads", "heads and hidden"] | None
"""Which widths stay as they are. Only some models let the heads' width differ from their share of the hidden size."""

VOCABULARY = 251  # A prime, so every split of it is uneven.
KEPT_TOKENS = VOCABULARY // 2  # Ids below this do not move.
HEAD_WIDTHS = (8, 16, 32)  # The first that suits the rope and the config class is used.
_ALIGNED = 8  # values of bf16 in 16 bytes

# Kinds of field, as patterns that match the whole name.
_DEPTH = r"(num|n)_((hidden|decoder|encoder|global)_)?layers?|(de|en)coder_layers|depth|num_(blocks|layers_per_stack)"
_LAYER_INDICES = r"(mlp_only|moe|cross_attention|index)_layers|.*(layers?|attn|block|visual)_(ids|idxs|indices|indexes)"
_SOURCES = r".*_source_layers"  # For each block, the one whose states it reads.
_HIDDEN = r"hidden_size|d_model|n_embd|emb_dim"
_HEADS = r"(num_)?(decoder_)?attention_heads|n_heads?|num_heads"
_HEAD_WIDTH = r"(?!mamba).*head_(dim|size)|d_head|dim_head|d_kv|kv_channels|rotary_dim"
_FOLLOWS_HIDDEN = (
    r".*(embed|embedding|embed_proj)_(dim|size)|(attention|out|backbone)_hidden_size|hidden_size_global|lru_width"
    r"|mamba_(d_ssm|d_head|headdim)|(projector|vision|adapter)_(in|out)(put)?_(dim|size)"
)
# Where one part feeds another.
_OTHERS_HIDDEN = r"(out|text|encoder)_hidden_size|hidden_size_global|adapter_out_dim|projection_dim"
_FOLLOWS_PIXELS = r"window_size|max_position_embeddings"  # In a tower, which must fit what the processor gives.
_TOWER_BLOCKS = r"vision_feature_layers?|insert_layer_id"
_SHARES_OF_HIDDEN = r".*_embds_dim"
_FEED_FORWARD = r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|[nd]_inner|d_?ff|dim_ff|mlp_dim|feed_forward_size"
_EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts"
_TOP_K = r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts"
_RANDOM = r".*(dropout|pdrop|layerdrop|drop_?path|drop_rate|jitter|noise).*"
_LIMITS = {
    r"(?!audio).*vocab_size(_per_layer_input|_base)?|.*_vocab": VOCABULARY,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention(_window_len)?": 8,
    r"(attention_|mamba_)?chunk_size|.*attn_chunk_length|index_topk|indexer_budget": 8,
    r"(ssm_)?state_size|mamba_(d_state|head_dim)|zero_expert_num|split_ngram_parts": 8,
    r".*rank|hidden_size_per_layer_input|router_hidden_size|moe_latent_size|prompt_mid_dim": 16,
    r"n_layers_per_.*block|num_res_blocks": 1,
    r"index_(kpool|compression|num_(local|sink)_tokens)": 2,
    r"index_pool_size|downsample_hidden_size|base_channels": 32,
}
# Numbers that divide the blocks into kinds: (block, depth, a value for each pattern) -> its kind.
_BLOCK_RULES: dict[tuple[str, ...], Callable[..., object]] = {
    ("first_k_dense_replace|num_dense_(layers|blocks)",): lambda block, depth, dense: block < dense,
    ("num_kv_shared_layers",): lambda block, depth, shared: block >= depth - shared,
    ("decoder_sparse_step|moe_layer_interval",): lambda block, depth, step: (block + 1) % step == 0,
    ("moe_layer_start_index", "moe_layer_end_index"): lambda block, depth, first, last: first <= block <= last,
    (".*layer_index_start", ".*layer_index_end"): lambda block, depth, start, end: start <= block < end,
    ("attn_layer_period", "attn_layer_offset"): lambda block, depth, period, offset: block % period == offset,
    ("expert_layer_period", "expert_layer_offset"): lambda block, depth, period, offset: block % period == offset,
    ("n_input_layers", "n_recurrent_layers", "n_output_layers"): lambda block, depth, first, looped, last: (
        block >= first,
        block >= first + looped,
        block >= depth - last,
    ),
}
# Values for fields that some default configs leave as None, although their model needs them.
_REQUIRED: dict[str, Callable[[Any], Any]] = {
    "head_dim": lambda config: config.hidden_size // config.num_attention_heads,
    "num_key_value_heads": lambda config: config.num_attention_heads,
    "n_routed_experts|indexer_(budget|n_heads)": lambda config: 8,
    "num_experts_per_tok|indexer_compress_ratio": lambda config: 2,
    "n_shared_experts|indexer_kv_heads": lambda config: 1,
    "indexer_head_dim": lambda config: config.head_dim,
    "default_language": lambda config: config.languages[0],
}
# Some default configs have none of a kind of layer that their published models have. By a field that shows which kind.
_LEFT_OUT_LAYERS: dict[str, Callable[[Any], Fields]] = {
    "conv_L_cache": lambda config: _alternating(config, "conv") if _lacks(config, "conv") else {},
    "mamba_d_conv": lambda config: (
        _alternating(config, config.layer_types[0]) if _lacks(config, "full_attention") else {}
    ),
    "attn_layer_indices": lambda config: {"attn_layer_indices": config.attn_layer_indices or [1]},
    "enable_moe_block": lambda config: {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
}


class _Cut(NamedTuple):
    head_width: int
    ep: int
    tp: int
    keep: Keep


def shrink_config(
    config: PreTrainedConfig,
    least_blocks: int = 2,
    ep: int = 1,
    tp: int = 1,
    keep: Keep = None,
    moved_tokens: dict[int, int] | None = None,
) -> PreTrainedConfig:
    """A new config with little depth, width and vocabulary, the same heads, and one block of each kind.

    Its experts can be dealt out to `ep` ranks, and their parts on `tp` ranks suit grouped_mm, if the real ones do.
    `moved_tokens` gets the new id of each special token. Configs that are shrunk with the same one agree.
    """
    moved_tokens = {} if moved_tokens is None else moved_tokens
    for head_width in HEAD_WIDTHS:
        try:
            return _shrink(config, _Cut(head_width, ep, tp, keep), least_blocks, moved_tokens)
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


def default_config(model_type: str, **fields: Any) -> PreTrainedConfig:
    """The default config of a type of model, as a decoder with every kind of layer and every required field."""
    try:
        config = AutoConfig.for_model(model_type, **fields)
    except Exception as error:
        raise ModelError(f"{model_type} has no default config: {' '.join(str(error).split())}") from error
    text = config.get_text_config(decoder=True)
    for name, value in list(vars(text).items()):
        for pattern, fill in _REQUIRED.items():
            if value is None and re.fullmatch(pattern, name):
                setattr(text, name, fill(text))
    for name in _LEFT_OUT_LAYERS.keys() & vars(text).keys():
        text.update(_LEFT_OUT_LAYERS[name](text))
    if "is_decoder" in vars(config):
        config.is_decoder = True
    return config


def _lacks(config: Any, layer_type: str) -> bool:
    return "layer_types" in vars(config) and layer_type not in (config.layer_types or ())


def _alternating(config: Any, layer_type: str) -> Fields:
    return {"layer_types": [(layer_type, "full_attention")[block % 2] for block in range(config.num_hidden_layers)]}


def _shrink(config: PreTrainedConfig, cut: _Cut, least_blocks: int, moved_tokens: dict[int, int]) -> PreTrainedConfig:
    parts = {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    fields = {name: value for name, value in config.to_dict().items() if name not in parts}
    if fields.get("num_hidden_layers") != vars(config).get("num_hidden_layers"):  # Its file counts halves of blocks.
        fields |= {name: value for name, value in vars(config).items() if re.search("layers$|^layer_types$", name)}
    rope = fields.get("rope_parameters") or {}
    if "rope_type" in rope and "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ()):
        rope.setdefault("mrope_section", [1, 1, 1])  # The model's own default is for heads of the full width.
    kept = {}
    if "patch_size" in fields and "text_config" not in parts:  # A tower, whose kernels are not ours.
        cut, kept = cut._replace(keep=None), _numbers(fields, _FOLLOWS_PIXELS)
    fields |= _cut_depth(fields, least_blocks)
    for changes in fields.get("per_layer_config", {}).values():
        block = _cut_sizes(fields | changes, cut, whole=fields)
        changes |= {name: block[name] for name in changes}
    fields = _cut_sizes(fields, cut, whole=fields) | _move_tokens(fields, moved_tokens) | _first_blocks(fields) | kept
    small = {name: _shrink(part, cut, least_blocks, moved_tokens) for name, part in parts.items()}
    _join_parts(parts, small)
    if "text_config" in parts:
        fields |= _widths_of_parts(vars(config), parts, small)
    # The constructor validates, and recomputes what it derives, just as loading the saved config will.
    return type(config)(**fields, **small, attn_implementation=config._attn_implementation)


def _join_parts(parts: dict[str, PreTrainedConfig], small: dict[str, PreTrainedConfig]) -> None:
    """Each part is cut at its own scale, but one whose output was as wide as another's states must stay so."""
    for name, other in itertools.permutations(parts, 2):
        outputs = _OTHERS_HIDDEN + "|hidden_size" * (_own_width(vars(parts[name])) != _HIDDEN)
        for field, width in _numbers(vars(parts[name]), outputs).items():
            if width == _first(vars(parts[other]), _HIDDEN):
                setattr(small[name], field, _first(vars(small[other]), _HIDDEN))


def _widths_of_parts(wrapper: Fields, parts: dict[str, PreTrainedConfig], small: dict[str, PreTrainedConfig]) -> Fields:
    """A wrapper may repeat a part's width, or that of four of its patches side by side."""
    widths = {
        times * _first(vars(parts[name]), _HIDDEN): times * _first(vars(small[name]), _HIDDEN)
        for times in (4, 1)
        for name in (*parts, "text_config")
    }
    return {name: widths[n] for name, n in _numbers(wrapper, ".*hidden_size|projection_dim").items() if n in widths}


def _own_width(fields: Fields) -> str:
    """A tower with both calls its own width `embed_dim`, and that of its output `hidden_size`."""
    return "embed_dim" if {"patch_size", "embed_dim", "hidden_size"} <= fields.keys() else _HIDDEN


def _first_blocks(fields: Fields) -> Fields:
    """A wrapper names blocks of its tower, which keeps two or more."""

    def within(block: Any) -> Any:
        return list(map(within, block)) if isinstance(block, list) else block and max(-2, min(block, 1))

    return {name: within(value) for name, value in fields.items() if re.fullmatch(_TOWER_BLOCKS, name)}


def _numbers(fields: Fields, pattern: str) -> dict[str, int]:
    return {name: n for name, n in fields.items() if type(n) is int and n > 0 and re.fullmatch(pattern, name)}


def _first(fields: Fields, *patterns: str) -> int:
    return next((n for pattern in patterns for n in _numbers(fields, pattern).values()), 0)


def _cut_depth(fields: Fields, least_blocks: int) -> Fields:
    """Keep the first block of each kind, and renumber whatever describes the blocks."""
    depth = _first(fields, "num_hidden_layers", _DEPTH) or len(fields.get("layers_block_type", ()))
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and "token" not in name}
    if "block_types" in lists:  # A pattern that repeats.
        lists["block_types"] = (lists["block_types"] * depth)[:depth]
    indices = {name: value for name, value in lists.items() if re.fullmatch(_LAYER_INDICES, name)}
    columns = {name: value for name, value in lists.items() if len(value) == depth and name not in indices}
    sources = {name: columns.pop(name) for name in list(columns) if re.fullmatch(_SOURCES, name)}
    overrides = {int(block): changes for block, changes in fields.get("per_layer_config", {}).items()}
    rules = {}
    for patterns, rule in _BLOCK_RULES.items():
        names = tuple(name for pattern in patterns for name in fields if re.fullmatch(pattern, name))
        if len(names) == len(patterns) and _numbers(fields, patterns[0]):
            rules[names] = rule, [rule(block, depth, *(fields[name] for name in names)) for block in range(depth)]

    behaviour = [*columns.values(), *(sides for _, sides in rules.values())]
    behaviour += [[block in chosen for block in range(depth)] for chosen in indices.values()]
    behaviour += [[source == block for block, source in enumerate(column)] for column in sources.values()]
    kinds = [[overrides.get(block), *(each[block] for each in behaviour)] for block in range(depth)]
    # Hybrid blocks may share their weights, and it takes two to show that.
    kept = [block for block, kind in enumerate(kinds) if kinds[:block].count(kind) < (2 if "hybrid" in kind else 1)]
    kept = sorted([*kept, *sorted(set(range(depth)) - set(kept))[: max(0, least_blocks - len(kept))]])
    kept = sorted({*kept, *(column[block] for column in sources.values() for block in kept)})
    while (changes := _fit_rules(rules, kept)) is None:  # A period cannot describe every choice of blocks.
        kept = sorted([*kept, min(set(range(depth)) - set(kept))])

    changes |= {name: len(kept) if n == depth else min(n, 2) for name, n in _numbers(fields, _DEPTH).items()}
    changes |= {name: [column[block] for block in kept] for name, column in columns.items()}
    changes |= {name: [new for new, old in enumerate(kept) if old in chosen] for name, chosen in indices.items()}
    changes |= {name: [kept.index(column[block]) for block in kept] for name, column in sources.items()}
    if "per_layer_config" in fields:
        changes["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    return changes


def _fit_rules(rules: dict[tuple[str, ...], tuple[Callable[..., object], list]], kept: list[int]) -> Fields | None:
    """The smallest values under which each kept block is of the kind that it was, if there are any."""
    changes: Fields = {}
    for names, (rule, sides) in rules.items():
        for values in itertools.product(range(1, len(kept) + 2), *[range(len(kept) + 1)] * (len(names) - 1)):
            if all(rule(new, len(kept), *values) == sides[old] for new, old in enumerate(kept)):
                changes |= zip(names, values, strict=True)
                break
        else:
            return None
    return changes


def _cut_sizes(fields: Fields, cut: _Cut, whole: Fields) -> Fields:
    """`fields`, which may be one block's, with all but the depth cut at the scale of the `whole` model."""
    small = fields | _cut_widths(fields, cut, whole) | _cut_experts(fields, cut.ep)
    heads = _first(whole, _HEADS) or 1
    degrees = math.lcm(
        48, _ALIGNED * cut.tp, heads // math.gcd(heads, 1024)
    )  # Odd factors of the heads are likely degrees too.
    for name, value in fields.items():
        if re.fullmatch(_FEED_FORWARD, name):
            small[name] = _each(value, lambda width: _feed_forward(width, degrees))
    if "pixel_shuffle_ratio" in fields:  # Its projector is as wide as its MLP, and takes several patches side by side.
        small["intermediate_size"] = fields["intermediate_size"] * small["hidden_size"] // fields["hidden_size"]
    for pattern, limit in _LIMITS.items():
        small |= {name: min(n, limit) for name, n in _numbers(fields, pattern).items()}
    if fields.get("rope_parameters"):  # Its length stays: it costs nothing, and scaled rope derives factors from it.
        head = _first(small, "head_dim") or _first(small, _HIDDEN) // heads
        return small | {"rope_parameters": _cut_rope(fields["rope_parameters"], head)}
    return small | dict.fromkeys(_numbers(fields, "max_position_embeddings|n_positions|max_seq_len"), 256)


def _cut_rope(rope: Fields, head: int) -> Fields:
    """Fit what is given for each frequency to the frequencies that are left."""
    frequencies, odd = divmod(int(head * (rope.get("partial_rotary_factor") or 1)), 2)
    if odd:
        raise ValueError(f"Its partial rope would rotate an odd number of a head's {head} channels.")
    small = {name: _cut_rope(value, head) if isinstance(value, dict) else value for name, value in rope.items()}
    for name in {"short_factor", "long_factor"} & rope.keys():
        small[name] = [rope[name][i * len(rope[name]) // frequencies] for i in range(frequencies)]
    if axes := len(rope.get("mrope_section") or ()):
        small["mrope_section"] = [len(range(axis, frequencies, axes)) for axis in range(axes)]
        if axes == 3 and rope["mrope_section"][0] == rope["mrope_section"][1] != rope["mrope_section"][2]:
            small["mrope_section"] = [side := frequencies // 3, side, frequencies - 2 * side]  # Height and width.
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


def _cut_widths(fields: Fields, cut: _Cut, whole: Fields) -> Fields:
    """Scale by common ratios, so that widths which were equal, or multiples of each other, still are."""
    hidden = _first(whole, _own_width(whole))
    if not hidden or cut.keep == "heads and hidden":
        return {}
    heads = _first(whole, "num_attention_heads", "(num_)?decoder_attention_heads", _HEADS, ".*attention_heads") or 4
    head = _first(whole, "v_head_dim", "head_dim") or hidden / heads

    def narrow(width: float) -> int:
        return 4 * math.ceil(width * min(1, cut.head_width / head) / 4)

    small_hidden = min(hidden, heads * narrow(hidden / heads))
    widths = _numbers(fields, _HEAD_WIDTH)
    if cut.keep:
        small: Fields = widths or {"head_dim": hidden // heads}
    else:
        small = {name: min(n, narrow(n)) for name, n in widths.items()}
    for name, n in _numbers(fields, f"{_HIDDEN}|{_FOLLOWS_HIDDEN}").items():
        scaled, remainder = divmod(n * small_hidden, hidden)
        small[name] = 4 * (scaled // 4 + 1) if remainder else scaled
    for name in filter(re.compile(_SHARES_OF_HIDDEN).fullmatch, fields):
        shares = [n * small_hidden // hidden for n in fields[name][:-1]]
        small[name] = [*shares, small_hidden - sum(shares)]
    if {"qk_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"} <= small.keys():
        small["qk_head_dim"] = small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
    return small


def _cut_experts(fields: Fields, ep: int) -> Fields:
    experts = _first(fields, _EXPERTS)
    if experts <= 16:
        return {}
    count = max((16, 12), key=lambda n: math.gcd(n, experts))  # Whichever more of the same degrees divide.
    if count % ep or count == ep:
        count = min(experts, ep * max(2, math.ceil(count / ep)))  # Adapters need two on a rank.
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
        return token if token < KEPT_TOKENS else moved.setdefault(token, VOCABULARY - 1 - len(moved) % 100)

    return {name: _each(value, move) for name, value in fields.items() if re.search("token_(ids?|index)$", name)}
