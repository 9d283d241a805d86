"""A model's tokenizer, with the tokens that a run adds to it."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from hyper_parallel.config import ModelConfig
from hyper_parallel.errors import ConfigError, DataError, ModelError
from hyper_parallel.models.building.hub import fetch_code, model_folder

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


def tokenizer_of(settings: ModelConfig) -> Any:
    """An adapter's own, if it has one. `None` if there is none at all."""
    trusts = settings.trust_remote_code
    is_adapters = settings.adapter and _has_tokenizer(fetch_tokenizer(settings.adapter, trusts))
    tokenizer = stored_tokenizer(str(settings.adapter) if is_adapters else settings.path, trusts)
    if settings.add_tokens:
        if tokenizer is None:
            raise ConfigError(f"model.add_tokens needs a tokenizer, but none was found in {settings.path}.")
        tokenizer.add_tokens([token for token in settings.add_tokens if token not in tokenizer.get_added_vocab()])
    return tokenizer


def new_token_ids(settings: ModelConfig) -> range | None:
    """Those that `model.add_tokens` adds. It ends where the tokenizer does, which an adapter may have made longer."""
    if not (settings.add_tokens or settings.adapter):
        return None
    return _new_token_ids(settings.path, settings.adapter, settings.add_tokens, settings.trust_remote_code)


@lru_cache(maxsize=4)
def _new_token_ids(path: str, adapter: str | None, tokens: tuple[str, ...], trusts: bool) -> range | None:
    settings = ModelConfig.model_construct(path=path, adapter=adapter, trust_remote_code=trusts)
    both = [tokenizer_of(settings.model_copy(update={"add_tokens": each})) for each in ((), tokens)]
    return None if None in both else range(*(max(each.get_vocab().values()) + 1 for each in both))


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _TOKENIZER_FILES)


def fetch_tokenizer(name: str, trust_remote_code: bool) -> Path:
    folder = model_folder(name, *_FETCHED_FILES)
    if trust_remote_code:
        model_folder(name, *_FILES_OF_OWN_CODE)
        for description in ("config.json", "tokenizer_config.json"):
            fetch_code(name, description)
    return folder


def stored_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """`None` if there is none."""
    from transformers import AutoTokenizer  # both take seconds to import

    from hyper_parallel.models.building.stored_config import read_model_config

    folder = fetch_tokenizer(name, trust_remote_code)
    if not _has_tokenizer(folder):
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
