"""How many tokens a whole run trains on."""

from collections.abc import Mapping
from typing import Any, Protocol

from hyper_parallel.config import RunConfig
from hyper_parallel.data import PreparedData, load_processor, load_tokenizer, prepare_data
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.building.build import load_model_config
from hyper_parallel.models.building.stored_adapter import with_model_settled
from hyper_parallel.objectives import objective_for
from hyper_parallel.objectives.base import data_needs


class TrainingData(Protocol):
    @property
    def training(self) -> Mapping[str, Any]:
        """Each source's rows, which have a length and `tokens`."""


def rows_and_tokens(data: TrainingData | None) -> tuple[int, int]:
    """Of one epoch, or zeros without cached data."""
    sources = data.training.values() if data else ()
    return sum(map(len, sources)), sum(source.tokens for source in sources)


def read_data(config: RunConfig) -> PreparedData:
    """Through the token cache, which the run then finds."""
    if config.data.streaming:
        raise ConfigError("--read-data cannot count a stream. Leave it out: train.steps gives such a run's hours.")
    config = with_model_settled(config)
    tokenizer = load_tokenizer(config.model, config.data)
    return prepare_data(
        config.data,
        tokenizer,
        vocab_size=load_model_config(config.model).get_text_config(decoder=True).vocab_size,
        seed=config.train.seed,
        processor=load_processor(config.model, config.data, tokenizer),
        towers=config.model.towers,
        **data_needs(objective_for(config.objective)),
    )
