"""The `model` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from hyper_parallel.config.section import Section
from hyper_parallel.config.values import Auto, Location, Positive, PositiveInt, RatioBelowOne, as_list
from hyper_parallel.errors import ConfigError

# As a regular expression, `q_proj` matches nothing, since it has to match a whole name. `lm_head` and `model.x` do.
_NAMES = re.compile(r"[\w.]+([, ]+[\w.]+)+|(?!lm_head$|model\.|transformer\.)[\w.]+")


class LoraSettings(Section):
    """Low-rank adapters. Most other fields of peft's `LoraConfig` work too. See docs/training.md#the-model."""

    model_config = ConfigDict(extra="allow")
    prefix = "model.lora."

    r: Annotated[PositiveInt, Field(le=1 << 16)] = Field(default=16, description="The adapters' rank.")
    alpha: PositiveInt | Positive = Field(default=32, description="An adapter's output is scaled by `alpha / r`.")
    dropout: RatioBelowOne = Field(default=0.0, description="Dropout on an adapter's input.")
    target_modules: Literal["all-linear"] | str | list[str] = Field(
        default="all-linear", description="The modules to adapt: `all-linear`, a list of names or a regular expression."
    )

    @model_validator(mode="before")
    @classmethod
    def _spell_as_peft_does(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = values | ({"bias": "none"} if values.get("bias", "") in (None, False) else {})
        # Not exclude_modules: stored runs have a name there that excluded nothing, being read as a pattern.
        for key in ("target_modules", "modules_to_save", "target_parameters"):
            if isinstance(text := values.get(key), str) and _NAMES.fullmatch(text):
                names = text.replace(",", " ").split()
                values[key] = text if key == "modules_to_save" and len(names) == 1 else names
        return values


class ModelConfig(Section):
    """The model to train."""

    prefix = "model."

    path: Location = Field(
        description="The model's name on the Hugging Face Hub, or its folder. A peft adapter's names its base."
    )
    init: Literal["pretrained", "random"] = Field(
        default="pretrained", description="`random` needs only `config.json`, and gives the same weights on any layout."
    )
    overrides: dict[str, Any] = Field(default={}, description="Fields of the model's `config.json` to replace.")
    trust_remote_code: bool = Field(
        default=False, description="Run Python code that comes with the model or its tokenizer."
    )
    lora: LoraSettings | None = Field(default=None, description="Train low-rank adapters on frozen weights.")
    generated: Location | None = Field(default=None, description="A codegen bundle to train with. See docs/codegen.md.")
    adapter: Location | None = Field(default=None, description="A peft adapter of `path`, to go on training.")
    quantize: Literal["auto", "none", "nf4", "fp8"] = Field(
        default="auto", description="The format of frozen weights. `auto` keeps the stored one. See docs/published.md."
    )
    add_tokens: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(), description="New tokens. Their rows in the embedding and the head start as the mean of the others."
    )
    freeze: Auto | tuple[str, ...] = Field(
        default="auto", description="Globs of the parameters or modules that are not trained. `auto` is the towers."
    )

    towers: Auto | bool = Field(
        default="auto", description="Load the towers that read images. `auto` does if the data has any."
    )

    @field_validator("add_tokens", "freeze", mode="before")
    @classmethod
    def _allow_one(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "freeze" and isinstance(value, str):
            return value if value == "auto" else value.replace(",", " ").split()
        return as_list(value)

    @model_validator(mode="after")
    def _refuse_what_needs_stored_weights(self) -> Self:
        for key in ("adapter", "quantize"):
            if self.init == "random" and getattr(self, key) not in (None, "auto", "none"):
                raise ConfigError(
                    f"{self.setting(key)} needs stored weights, and model.init=random reads none. Drop one."
                )
        return self
