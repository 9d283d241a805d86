"""The `objective` section."""

from pydantic import Field, field_validator

from hyper_parallel.config.classes import is_class_name
from hyper_parallel.config.section import Section
from hyper_parallel.errors import ConfigError


class ObjectiveConfig(Section):
    """What a run minimises. See docs/objectives.md."""

    prefix = "objective."

    name: str = Field(
        default="sft",
        description="`sft` is the cross-entropy of the labelled tokens. `package.module:Class` is your own.",
    )

    @field_validator("name")
    @classmethod
    def _refuse_unknown(cls, name: str) -> str:
        if name != "sft" and not is_class_name(name):
            raise ConfigError(f"objective.name={name} is no objective. Use sft, or package.module:Class for your own.")
        return name
