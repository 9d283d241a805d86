"""Loading a model's tokenizer, with the chat template that the run asks for."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeAlias

from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.errors import DataError

Tokenizer: TypeAlias = Any
"""Whatever `transformers.AutoTokenizer` returns."""

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def load_tokenizer(model: ModelConfig, data: DataConfig) -> Tokenizer | None:
    """The model's tokenizer, carrying `data.chat_template` if that is set. None if the model has no tokenizer."""
    tokenizer = _load(model.path, model.trust_remote_code)
    if data.chat_template is not None:
        if tokenizer is None:
            raise DataError(f"data.chat_template needs a tokenizer, but none was found in {model.path}.")
        tokenizer.chat_template = _read_template(data.chat_template, model.trust_remote_code)
    return tokenizer


def tokenizer_identity(tokenizer: Tokenizer) -> str:
    """A digest of everything that decides a text's tokens."""
    if hasattr(tokenizer, "backend_tokenizer"):
        # Each call sets these two afresh, so they only tell how the tokenizer was last used.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        rules: Any = hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
    else:
        rules = {"vocabulary": tokenizer.get_vocab(), "settings": tokenizer.init_kwargs}
    parts = (
        type(tokenizer).__name__,
        rules,
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        tokenizer.chat_template,
    )
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _load(name: str, trust_remote_code: bool) -> Tokenizer | None:
    from transformers import AutoTokenizer  # it takes seconds to import

    from hyper_parallel.checkpoint.safetensors_files import find_model_file

    if not any(find_model_file(name, file) for file in _TOKENIZER_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise DataError(
                f"The tokenizer of {name} is Python code of its own. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise DataError(f"Cannot load the tokenizer of {name}: {error}") from error
    # With no vocabulary file, some classes invent a tokenizer that knows only their special tokens.
    return tokenizer if len(tokenizer) > len(set(tokenizer.all_special_ids)) else None


def _read_template(name: str, trust_remote_code: bool) -> str | dict[str, str]:
    path = Path(name)
    if not (path.is_file() or path.suffix in _TEMPLATE_SUFFIXES):
        lender = _load(name, trust_remote_code)
        if lender is None or not lender.chat_template:
            raise DataError(f"data.chat_template={name} is neither a file nor a model that has a chat template.")
        return lender.chat_template
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read data.chat_template={name}: {error}") from error
    if "messages" not in template or path.suffix == ".json":
        raise DataError(f"data.chat_template={name} should be a Jinja template that reads `messages`.")
    return template
