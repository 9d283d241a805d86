"""Loading a model's tokenizer, with the chat template that the run asks for."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.errors import DataError, ModelError
from hyper_parallel.models.building.hub import fetch_code, model_folder, refuse_if_only_uncached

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
_FETCHED_FILES = (
    *_TOKENIZER_FILES,
    *("config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.*.json"),
    *("merges.txt", "bpe.codes", "dict.txt", "emoji.json", "normalizer.json", "*vocab*.json", "word_*.json"),
    *("*.model", "tokenizer.model.v*", "*.spm", "*.tiktoken", "*.tokenizer"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_FILES_OF_OWN_CODE = ("*.json", "*.txt", "*.vocab")  # it may read any
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def load_tokenizer(model: ModelConfig, data: DataConfig) -> Tokenizer | None:
    """The model's tokenizer, carrying `data.chat_template` if that is set. None if the model has no tokenizer."""
    tokenizer = _load(model.path, model.trust_remote_code)
    if data.chat_template is not None:
        if tokenizer is None:
            raise DataError(f"data.chat_template needs a tokenizer, but none was found in {model.path}.")
        tokenizer.chat_template = _read_template(data.chat_template, model.trust_remote_code)
    return tokenizer


def fetch_tokenizers(model: ModelConfig, data: DataConfig) -> None:
    """Download what `load_tokenizer` reads."""
    _fetch(model.path, model.trust_remote_code)
    if data.chat_template is not None and not _is_template_file(data.chat_template):
        _fetch(data.chat_template, model.trust_remote_code)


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


def _fetch(name: str, trust_remote_code: bool) -> Path:
    folder = model_folder(name, *_FETCHED_FILES)
    if trust_remote_code:
        model_folder(name, *_FILES_OF_OWN_CODE)
        for description in ("config.json", "tokenizer_config.json"):
            fetch_code(name, description)
    return folder


def _load(name: str, trust_remote_code: bool) -> Tokenizer | None:
    from transformers import AutoTokenizer  # both take seconds to import

    from hyper_parallel.models.building.build import read_model_config

    folder = _fetch(name, trust_remote_code)
    if not any((folder / file).is_file() for file in _TOKENIZER_FILES):
        return None
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    with suppress(ModelError):  # transformers picks some tokenizers by the name in the config
        options["config"] = read_model_config(name, trust_remote_code)
    try:
        # By its folder, since transformers would otherwise ask the Hub which files there are.
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, **options)
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise DataError(
                f"The tokenizer of {name} is Python code of its own. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise DataError(f"Cannot load the tokenizer of {name}: {error}") from error
    if isinstance(templates := tokenizer.chat_template, dict):  # transformers keeps a BOM of their files
        tokenizer.chat_template = {name: each.removeprefix("\ufeff") for name, each in templates.items()}
    elif templates:
        tokenizer.chat_template = templates.removeprefix("\ufeff")
    # With no vocabulary file, some classes invent a tokenizer that knows only their special tokens.
    return tokenizer if len(tokenizer) > len(set(tokenizer.all_special_ids)) else None


def _is_template_file(name: str) -> bool:
    return Path(name).is_file() or Path(name).suffix in _TEMPLATE_SUFFIXES


def _read_template(name: str, trust_remote_code: bool) -> str | dict[str, str]:
    path = Path(name)
    if not _is_template_file(name):
        lender = _load(name, trust_remote_code)
        if lender is None or not lender.chat_template:
            refuse_if_only_uncached(name, "The chat template")
            raise DataError(f"data.chat_template={name} is neither a file nor a model that has a chat template.")
        return lender.chat_template
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read data.chat_template={name}: {error}") from error
    if "messages" not in template or path.suffix == ".json":
        raise DataError(f"data.chat_template={name} should be a Jinja template that reads `messages`.")
    return template
