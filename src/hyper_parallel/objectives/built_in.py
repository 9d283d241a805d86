"""What the objectives with keys in the config share."""

from typing import Any, ClassVar

from hyper_parallel.config.objective import FORMULA_KEYS, ObjectiveConfig
from hyper_parallel.errors import ConfigError
from hyper_parallel.objectives.base import Objective


class BuiltIn(Objective):
    """Its arguments are its formula's keys of the `objective` section, with their defaults. They become attributes."""

    name: ClassVar[str]
    is_separable = True

    def __init__(self, **keys: Any) -> None:
        own = FORMULA_KEYS[self.name]
        for key in (key for key in keys if key not in own):
            raise ConfigError(f"{type(self).__name__} has no argument {key}. It takes {', '.join(own)}.")
        config = ObjectiveConfig(name=self.name, **keys)
        vars(self).update({key: config.loss_types if key == "loss_type" else getattr(config, key) for key in own})
