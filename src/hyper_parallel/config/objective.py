"""The `objective` section."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from hyper_parallel.config.classes import is_class_name
from hyper_parallel.config.section import Section
from hyper_parallel.config.values import Auto, Location, NonNegative, Positive, Ratio, as_list
from hyper_parallel.errors import ConfigError, one_of

FORMULA_KEYS = {
    "sft": (),
    "dpo": ("beta", "loss_type", "loss_weights", "label_smoothing", "discopop_tau"),
    "ipo": ("beta",),
    "simpo": ("beta", "label_smoothing", "simpo_gamma", "cpo_alpha"),
    "orpo": ("beta",),
    "kto": ("beta", "loss_type", "desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "distill": ("beta", "temperature", "cross_entropy_weight"),
}
"""Those that each objective's formula reads."""

REFERENCE_KEYS = ("reference", "precompute_ref_log_probs")

_FROZEN_MODEL_KEYS = {"dpo": REFERENCE_KEYS, "ipo": REFERENCE_KEYS, "kto": REFERENCE_KEYS, "distill": ("teacher",)}

DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "robust", "udpo", "exo_pair", "hinge", "ipo", "discopop",
    "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "sft",
]  # fmt: skip
KtoLoss = Literal["kto", "apo_zero_unpaired"]

_LOSS_TYPES = {"dpo": get_args(DpoLoss), "kto": get_args(KtoLoss)}
_READ_BY_LOSS_TYPES = {"label_smoothing": ("sigmoid", "robust", "udpo", "exo_pair"), "discopop_tau": ("discopop",)}


class ObjectiveConfig(Section):
    """What a run minimises. A key is refused where it has no effect. See docs/objectives.md and docs/preferences.md."""

    prefix = "objective."

    name: str = Field(
        default="sft",
        description="`sft` is the cross-entropy of the labelled tokens. Also `dpo`, `ipo`, `simpo`, `orpo`, `kto`, "
        "`reward`, `distill`, or `package.module:Class` for your own.",
    )
    beta: NonNegative = Field(
        default=0.1,
        description="The scale of the rewards; for `orpo`, the weight of the odds ratio. For `distill`, 0 is the "
        "forward KL, 1 the reverse KL, and between them is the generalised JSD.",
    )
    reference: Auto | Location = Field(
        default="auto", description="The reference model. `auto` is the starting weights; with LoRA, the adapters off."
    )
    precompute_ref_log_probs: Auto | bool = Field(
        default="auto",
        description="Cache the reference's log-probabilities with the tokens, and train without it. `auto` does where "
        "that pays.",
    )
    teacher: Location | None = Field(default=None, description="The model to distil from.")
    disable_dropout: Auto | bool = Field(
        default="auto",
        description="Train without the model's own dropout. `auto` does, but for `sft` and an objective of your own.",
    )
    loss_type: tuple[str, ...] = Field(
        default=(), description="For `dpo`, one or several of TRL's, by default `sigmoid`. For `kto`, one of TRL's."
    )
    loss_weights: tuple[NonNegative, ...] = Field(default=(), description="One for each `loss_type`; by default 1.")
    label_smoothing: NonNegative = Field(
        default=0.0, lt=0.5, description="For `dpo` and `simpo`: the chance that a pair is the wrong way round."
    )
    discopop_tau: Positive = Field(default=0.05, description="The temperature of the `discopop` loss.")
    simpo_gamma: NonNegative = Field(default=0.5, description="The margin that `simpo` aims for.")
    cpo_alpha: NonNegative = Field(
        default=1.0, description="For `simpo`: the weight of the chosen answers' cross-entropy. 0 is the paper's loss."
    )
    desirable_weight: NonNegative = Field(default=1.0, description="For `kto`: the weight of a good answer.")
    undesirable_weight: NonNegative = Field(default=1.0, description="For `kto`: the weight of a bad answer.")
    center_rewards_coefficient: NonNegative | None = Field(
        default=None, description="For `reward`: the weight of a term that keeps the rewards around 0."
    )
    temperature: Positive = Field(default=1.0, description="For `distill`: it divides both models' logits.")
    cross_entropy_weight: Ratio = Field(
        default=0.0, lt=1, description="For `distill`: the cross-entropy's share of the loss."
    )

    @field_validator("name")
    @classmethod
    def _refuse_unknown(cls, name: str) -> str:
        if name not in FORMULA_KEYS and not is_class_name(name):
            raise ConfigError(
                f"objective.name={name} is no objective. Use {', '.join(FORMULA_KEYS)}, or package.module:Class for "
                "your own."
            )
        return name

    @field_validator("loss_type", "loss_weights", mode="before")
    @classmethod
    def _allow_one(cls, value: Any) -> Any:
        return as_list(value)

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        # Which frozen models a class of the user's needs is known only once it is imported.
        frozen = _FROZEN_MODEL_KEYS.get(self.name, ()) if self.is_built_in else (*REFERENCE_KEYS, "teacher")
        read = (*frozen, *FORMULA_KEYS.get(self.name, ()))
        for key in (key for key, _ in self if key not in read and not self.is_default(key)):
            readers = [name for name, keys in FORMULA_KEYS.items() if key in (*keys, *_FROZEN_MODEL_KEYS.get(name, ()))]
            if not readers:  # it is for all
                continue
            raise ConfigError(
                f"{self.setting(key)} has no effect with {self.setting('name')}. "
                f"Remove it, or set objective.name to {one_of(readers)}."
            )
        return self

    @model_validator(mode="after")
    def _check_beta(self) -> Self:
        if self.name == "distill" and self.beta > 1:
            raise ConfigError(f"{self.setting('beta')} must lie between 0, the forward KL, and 1, the reverse KL.")
        if self.name != "distill" and not self.beta:
            raise ConfigError(f"{self.setting('beta')} leaves {self.name} no preference to learn. Use 0.1, say.")
        return self

    @model_validator(mode="after")
    def _check_loss_types(self) -> Self:
        if not (known := _LOSS_TYPES.get(self.name)):
            return self
        for name in (name for name in self.loss_type if name not in known):
            why = (
                "depends on which pairs share a micro-batch" if name.startswith("aot") else f"is none of {self.name}'s"
            )
            raise ConfigError(f"objective.loss_type={name} {why}. Use {one_of(known)}.")
        if self.name == "kto" and len(self.loss_type) > 1:
            raise ConfigError(f"{self.setting('loss_type')} is several losses, and kto takes one. Leave one.")
        if self.loss_weights and (len(self.loss_weights) != len(self.loss_types) or not any(self.loss_weights)):
            raise ConfigError(
                f"{self.setting('loss_weights')} needs one weight for each of {list(self.loss_types)}, and not only 0."
            )
        for key, readers in _READ_BY_LOSS_TYPES.items():
            if not self.is_default(key) and not set(readers) & set(self.loss_types):
                raise ConfigError(
                    f"{self.setting(key)} has no effect on {one_of(self.loss_types)}. "
                    f"Remove it, or add {one_of(readers)} to objective.loss_type."
                )
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise ConfigError("objective.loss_type=exo_pair needs objective.label_smoothing. Set it to 0.001, say.")
        return self

    @property
    def is_built_in(self) -> bool:
        return self.name in FORMULA_KEYS

    @property
    def loss_types(self) -> tuple[str, ...]:
        return self.loss_type or _LOSS_TYPES[self.name][:1]

    @property
    def is_without_dropout(self) -> bool:
        return self.is_built_in and self.name != "sft" if self.disable_dropout == "auto" else self.disable_dropout
