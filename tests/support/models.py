"""Tiny stock models, the documents to train them on, and their loss in one process."""

import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 67

_DECODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}

FAMILIES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER | {"head_dim": 8},
    "gemma2": _DECODER
    | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 0.4, "attn_logit_softcapping": None},
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "phi3": _DECODER,
    "granite": _DECODER | {"logits_scaling": 3.0, "embedding_multiplier": 5.0},
    "mixtral": _DECODER | _EXPERTS | {"num_local_experts": 3, "output_router_logits": True},
    "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
    "qwen2_moe": _DECODER
    | _EXPERTS
    | {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 16,
        "output_router_logits": True,
    },
    "gpt_oss": _DECODER | _EXPERTS | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4},
    "phi": _DECODER | {"partial_rotary_factor": 1.0},
    "cohere": _DECODER | {"logit_scale": 0.25, "use_qk_norm": True},
    "gpt_neox": {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4},
    "opt": {
        "hidden_size": 24,
        "word_embed_proj_dim": 16,
        "ffn_dim": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "dropout": 0.0,
    },
    "bloom": {"hidden_size": 24, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "deepseek_v3": _DECODER
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 12,
        "q_lora_rank": 12,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


def tiny_config(family, **fields):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(family, **tokens | FAMILIES[family] | fields)


def tiny_model(family, **fields):
    return perturbed(lambda: AutoModelForCausalLM.from_config(tiny_config(family, **fields)))


def perturbed(build):
    """With no zero or constant parameter, behind which a fault could hide."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        for param in model.parameters():
            param += 0.1 * torch.randn_like(param)
    return model.train()


def with_long_memory(model):
    """As they are drawn, recurrences forget a token at once, and the gradients of their decay are mostly rounding."""
    with torch.no_grad():
        for name, param in model.named_parameters():
            param -= 4 * name.endswith("A_log")
    return model


def document(length, labelled, seed):
    """A record whose last `labelled` tokens are trained on."""
    ids = torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    return {"input_ids": ids, "labels": [-100] * (length - labelled) + ids[length - labelled :]}


def uneven_rows(step=0, packed=True):
    """Five rows, which no world of 2 to 4 ranks divides, with very different numbers of labels."""
    shapes = [[(9, 1)], [(6, 3), (5, 4), (3, 0)], [(19, 17)], [(4, 3), (13, 7)], [(7, 6)]]
    return [
        [document(*shape, seed=100 * step + 10 * row + index) for index, shape in enumerate(documents)][
            : 3 * packed + 1
        ]
        for row, documents in enumerate(shapes)
    ]


def micro_batch(rows):
    """As a user's collator would make it: unshifted labels, and positions that restart."""
    longest = max(sum(len(each["input_ids"]) for each in row) for row in rows)

    def column(of_document, padding):
        lines = [[value for each in row for value in of_document(each)] for row in rows]
        return torch.tensor([line + [padding] * (longest - len(line)) for line in lines])

    return {
        "input_ids": column(lambda each: each["input_ids"], 0),
        "labels": column(lambda each: each["labels"], -100),
        "attention_mask": column(lambda each: [1] * len(each["input_ids"]), 0),
        "position_ids": column(lambda each: range(len(each["input_ids"])), 0),
    }


def micro_batches(rows, rank, ranks, size=2):
    own = rows[rank::ranks]
    return [micro_batch(own[start : start + size]) for start in range(0, len(own), size)]


def stock_losses(stock, rows):
    """The mean cross-entropy with each document run alone, and the balance loss row by row."""
    documents = [each for row in rows for each in row]
    total = 0
    for each in documents:
        ids, labels = (torch.tensor(each[key], device=stock.device) for key in ("input_ids", "labels"))
        logits = stock(input_ids=ids[None]).logits[0, :-1].float()
        total += functional.cross_entropy(logits, labels[1:], reduction="sum")
    loss = total / sum(label != -100 for each in documents for label in each["labels"][1:])
    if not getattr(stock.config, "output_router_logits", False):
        return loss, None
    balance, tokens = 0, sum(len(each["input_ids"]) for each in documents)
    for row in rows:
        apart = {key: value.to(stock.device) for key, value in micro_batch([[each] for each in row]).items()}
        output = stock(input_ids=apart["input_ids"], attention_mask=apart["attention_mask"])
        balance += output.aux_loss * apart["attention_mask"].sum() / tokens
    return loss, balance


def stock_backward(stock, rows):
    loss, balance = stock_losses(stock, rows)
    (loss if balance is None else loss + stock.config.router_aux_loss_coef * balance).backward()
    return loss.detach(), balance
