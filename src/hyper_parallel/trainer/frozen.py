"""The reference and the teacher that a run has beside its model."""

import logging
from functools import cached_property

from torch import nn

from hyper_parallel.blueprint import Blueprint
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.distributed.apply import probe_on_ranks
from hyper_parallel.frozen_models import fetch_frozen, frozen_blueprint
from hyper_parallel.frozen_settings import STARTING_MODEL, frozen_needs, named_in_errors
from hyper_parallel.objectives import Objective

logger = logging.getLogger(__name__)


class FrozenModels:
    """Make it on every rank, once the policy's files are there. A model is built when all ranks first ask for it."""

    def __init__(self, config: RunConfig, objective: Objective) -> None:
        self._config, self.needs = config, frozen_needs(config, objective)._replace(is_cached=False)
        """It `is_cached` once the rows carry the reference's values."""
        self._blueprints: dict[str, Blueprint] = {}
        for path in (each for each in (self.needs.reference, self.needs.teacher) if each and each != STARTING_MODEL):
            fetch_frozen(config, path)
            self._blueprint(path)

    @cached_property
    def in_memory(self) -> dict[str, nn.Module]:
        """As arguments of `forward_backward`."""
        return {role: self.build(path) for role, path in self.needs.in_memory.items()}

    def build(self, path: str) -> nn.Module:
        with named_in_errors(self._config, path):
            model = self._blueprint(path).build()
            probe_on_ranks(model)
        return model

    def check_length(self, longest_row: int) -> None:
        for path, blueprint in self._blueprints.items():
            with named_in_errors(self._config, path):
                blueprint.check_length(longest_row)

    def describe(self) -> None:
        needs, own = self.needs, self._config.model.path
        if needs.has_reference:
            which = f"{own} as it starts" if needs.reference == STARTING_MODEL else needs.reference
            where = ", from the cache" * needs.is_cached
            logger.info("Reference: %s%s.", which or f"{own} with the adapters off", where)
        if needs.teacher:
            logger.info("Teacher: %s.", needs.teacher)

    def _blueprint(self, path: str) -> Blueprint:
        if path not in self._blueprints:
            self._blueprints[path] = outside_timeout(lambda: frozen_blueprint(self._config, path))
        return self._blueprints[path]
