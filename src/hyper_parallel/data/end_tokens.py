"""Whether a model can learn to stop where the chat template ends an answer."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyper_parallel.data.tokenizer import Tokenizer


def frozen_end_token_warning(model: Any, tokenizer: Tokenizer | None, end_token_ids: Sequence[int]) -> str | None:
    """A warning if `model`, which may be on the meta device, has a frozen head that never learnt the end token.

    A model that was trained to write an end token lists it as an EOS token. A base model does not.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if tokenizer is None or head is None or not end_token_ids:  # a reward model has no head that writes
        return None
    end, trained_rows = end_token_ids[0], getattr(getattr(head, "token_adapter", None), "token_indices", {})
    is_trained = any(param.requires_grad for param in head.parameters())
    if any(end in ids for ids in trained_rows.values()) or (is_trained and not trained_rows):
        return None
    if end in (_eos_token_ids(model.config) or {tokenizer.eos_token_id}):
        return None
    tables = (embedding,) if getattr(model.config, "tie_word_embeddings", False) else (embedding, head)
    rows = ", ".join(
        f"{name.rpartition('.')[2]}: [{end}]" for name, module in model.named_modules() if module in tables
    )
    way_out = (
        f"Set model.lora.trainable_token_indices='{{{rows}}}'" if hasattr(model, "peft_config") else "Thaw the head"
    )
    return (
        f"The chat template ends answers with {tokenizer.decode(end)}, which is not an EOS token of this "
        "model and so is probably untrained. Its weights are frozen, so the model may never learn to stop. "
        f"{way_out}, or start from an instruction-tuned model."
    )


def _eos_token_ids(config: Any) -> set[int]:
    from hyper_parallel.checkpoint.huggingface.safetensors_files import find_model_file  # it takes seconds to import

    listed = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config(decoder=True))]
    if path := find_model_file(config.name_or_path, "generation_config.json"):
        with suppress(ValueError):  # only a warning depends on it
            listed.append(json.loads(Path(path).read_bytes()).get("eos_token_id"))
    return {each for ids in listed for each in (ids if isinstance(ids, list) else [ids]) if each is not None}
