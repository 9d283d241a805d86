"""Building a run's reference and its teacher."""

from typing import Any

from hyper_parallel.blueprint import Blueprint
from hyper_parallel.codegen.running import Bundle
from hyper_parallel.config import DataConfig, RunConfig
from hyper_parallel.core.communication.patience import on_first_rank_outside_timeout
from hyper_parallel.data import load_processor, load_tokenizer
from hyper_parallel.data.fetch import at_one_commit, fetch_on_ranks
from hyper_parallel.distributed.step.frozen import MOST_PADDING
from hyper_parallel.errors import ConfigError
from hyper_parallel.frozen_settings import (
    STARTING_MODEL,
    FrozenNeeds,
    frozen_config,
    frozen_model_settings,
    frozen_needs,
    frozen_setting,
    load_causal_config,
    named_in_errors,
)
from hyper_parallel.models.building.build import load_model_config
from hyper_parallel.models.building.hub import snapshot_of

__all__ = ["FrozenNeeds", "fetch_frozen", "frozen_blueprint", "frozen_needs"]

_TRIED_SIZES = [(64, 96), (1200, 900)]


def frozen_blueprint(
    config: RunConfig, path: str, model_config: Any = None, bundle: Bundle | None = None, is_shrunk: bool = False
) -> Blueprint:
    """Nothing of it is trained, and its weights have the type that the policy computes in.

    Args:
        config: The run's, with what `auto` stands for.
        path: A model's, or `auto` for the one that the policy starts as.
        model_config: In place of the one that `path` has. Its vocabulary is then not compared with the policy's.
        bundle: As for `Blueprint.of`.
    """
    settings = frozen_model_settings(config, path)
    with named_in_errors(config, path):
        own_config = model_config or load_model_config(settings)
        if model_config is None and path != STARTING_MODEL:
            check_vocabulary(config, path)
            _check_processor(config, path)
        blueprint = Blueprint.of(frozen_config(config, path, own_config), own_config, bundle, is_shrunk=is_shrunk)
    blueprint.model.requires_grad_(False).eval()
    return blueprint


def fetch_frozen(config: RunConfig, path: str, weights: bool = True) -> None:
    """Call on every rank, once the policy's files are there."""
    settings = at_one_commit(lambda: frozen_model_settings(config, path))
    own = config.model_copy(update={"model": settings, "data": DataConfig()})
    with named_in_errors(config, path):
        if on_first_rank_outside_timeout(lambda: snapshot_of(own.model.path) is not None):  # before a long download
            on_first_rank_outside_timeout(lambda: check_vocabulary(config, path))
        fetch_on_ranks(own, weights)


def check_vocabulary(config: RunConfig, path: str) -> None:
    """Heads may differ by entries that no token has, but only two tokenizers can show that."""
    models = config.model, frozen_model_settings(config, path)
    own, other = load_model_config(config.model), load_causal_config(config, path)
    own_size, size = (each.get_text_config(decoder=True).vocab_size for each in (own, other))
    tokenizers = [load_tokenizer(each, DataConfig()) for each in models]
    ours, theirs = (None if each is None else each.get_vocab() for each in tokenizers)
    problem = f"{frozen_setting(config, path)} has another vocabulary than {config.model.path}"
    way_out = "Use a model with the same tokenizer."
    if ours and theirs and ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda item: item[::-1])
        raise ConfigError(
            f"{problem}: of {len(theirs):,} and {len(ours):,} tokens, {token!r} is number "
            f"{theirs.get(token, 'none')} there, and {ours.get(token, 'none')} here. {way_out}"
        )
    is_padded = ours and theirs and max(ours.values()) < min(own_size, size) and abs(size - own_size) <= MOST_PADDING
    if size != own_size and not is_padded:
        raise ConfigError(f"{problem}: its head has {size:,} tokens, and the model's {own_size:,}. {way_out}")


def _check_processor(config: RunConfig, path: str) -> None:
    """The frozen model is given the tokens and pixels that the policy's processor makes."""
    if config.model.towers is not True:
        return
    tokenizer = load_tokenizer(config.model, config.data)
    models = config.model, frozen_model_settings(config, path)
    processors = [load_processor(each, config.data, tokenizer) for each in models]
    if not processors[0] or not processors[1] or processors[0].identity == processors[1].identity:
        return
    ours, theirs = ([media.inputs for _, media in each.made_up(_TRIED_SIZES)[1]] for each in processors if each)
    if not all(
        own.keys() == other.keys() and all(own[name].equal(other[name]) for name in own)
        for own, other in zip(ours, theirs, strict=False)
    ):
        raise ConfigError(
            f"{frozen_setting(config, path)} reads images otherwise than {config.model.path}, and both get the same "
            "pixels. Use a model with the same processor."
        )
