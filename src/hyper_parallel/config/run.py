"""The sections that steer a run, and the config that holds every section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hyper_parallel.config.classes import is_class_name
from hyper_parallel.config.cuda_graphs import BIAS_COUNTS_TOKENS, graph_refusal, why_no_graph
from hyper_parallel.config.data import DataConfig
from hyper_parallel.config.memory import MemoryConfig
from hyper_parallel.config.model import ModelConfig
from hyper_parallel.config.objective import ObjectiveConfig
from hyper_parallel.config.parallel import Strategy
from hyper_parallel.config.section import Section
from hyper_parallel.config.values import (
    Auto,
    Chunks,
    Location,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Ratio,
    RatioBelowOne,
    as_list,
)
from hyper_parallel.errors import ConfigError


class TrainConfig(Section):
    """The length, batches and arithmetic of a run."""

    prefix = "train."

    steps: PositiveInt | None = Field(default=None, description="Optimizer steps. It wins over `epochs`.")
    epochs: PositiveInt = Field(default=1, description="Passes over the training rows.")
    max_minutes: Positive | None = Field(default=None, description="Save a checkpoint and stop after this long.")
    global_batch: Annotated[PositiveInt, Field(le=1 << 24)] | Auto = Field(
        default="auto",
        description="Rows a step over all ranks, any number. `auto` is `micro_batch * dp_replicate * dp_shard`, and a "
        "resume keeps it.",
    )
    micro_batch: Annotated[PositiveInt, Field(le=1 << 16)] = Field(
        default=1, description="Rows that a rank runs at once."
    )
    precision: Literal["auto", "fp32", "bf16", "bf16-mixed", "fp8"] = Field(
        default="auto",
        description="`bf16-mixed` keeps fp32 master weights, and so does `fp8`, in which the blocks' linear layers "
        "multiply. `auto` is `bf16-mixed` on an accelerator and `fp32` on CPU. See docs/precision.md.",
    )
    compile: bool | Auto = Field(
        default="auto",
        description="Compile the model's blocks. `auto` does so where it pays within the run. See docs/memory.md.",
    )
    cuda_graphs: bool | Auto = Field(
        default="auto",
        description="Replay the whole step as one CUDA graph. `auto` does so for a small model with packed rows on "
        "one card. See docs/cuda_graphs.md.",
    )
    check: bool | Auto = Field(
        default="auto",
        description="Before training, compare one step of a shrunk model with the stock model. `auto` does so on an "
        "accelerator, and in any run with images. See docs/parallelism.md.",
    )
    clip_norm: NonNegative = Field(default=1.0, description="The largest gradient norm. 0 turns clipping off.")
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = Field(
        default=0, description="Seeds the order of rows, the held-out records, random weights and dropout."
    )
    eval_every: PositiveInt | None = Field(
        default=None, description="Steps between evaluations. It needs `data.eval` or `output.samples`."
    )
    best: str | None = Field(
        default=None,
        description="A metric of the evaluations, such as `eval_loss`. Its best checkpoint is kept, and exported.",
    )
    greater_is_better: bool | None = Field(
        default=None,
        description="Of `best`. If unset, true unless it ends in `loss`, `perplexity` or `cross_entropy`, "
        "or is a teacher's `divergence`.",
    )
    patience: PositiveInt | None = Field(
        default=None, description="Evaluations in a row without a better `best`, after which the run finishes."
    )
    callbacks: tuple[str, ...] = Field(default=(), description="Each is `package.module:Class`. See docs/python.md.")

    @property
    def has_masters(self) -> bool:
        """Whether trained weights are kept in fp32, and the model computes with copies in bf16."""
        return self.precision in ("bf16-mixed", "fp8")

    @field_validator("callbacks", mode="before")
    @classmethod
    def _list_callbacks(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("callbacks")
    @classmethod
    def _refuse_other_than_classes(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in (each for each in names if not is_class_name(each)):
            raise ConfigError(f"train.callbacks has {name!r}, which names no class. Write package.module:Class.")
        return names

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        if self.greater_is_better is not None and self.best is None:
            raise ConfigError(f"{self.setting('greater_is_better')} needs train.best. Set train.best to a metric.")
        for key, example in (("best", "eval_loss"), ("eval_every", 100)):
            if self.patience and getattr(self, key) is None:
                raise ConfigError(f"{self.setting('patience')} needs train.{key}. Set train.{key}={example}, say.")
        return self

    @field_validator("clip_norm", mode="before")
    @classmethod
    def _allow_off(cls, value: Any) -> Any:
        return 0.0 if str(value).lower() in ("none", "false") and value is not None else value


class OptimizerConfig(Section):
    """The optimizer and its learning rate."""

    prefix = "optimizer."

    name: Literal["adamw", "adamw_8bit", "muon", "sgd"] = Field(
        default="adamw", description="The optimizer. `adamw_8bit` needs bitsandbytes. `sgd` has no momentum."
    )
    lr: NonNegative = Field(default=2e-5, description="The peak learning rate.")
    betas: tuple[RatioBelowOne, RatioBelowOne] = Field(
        default=(0.9, 0.999), description="AdamW's two decay rates. Not for `sgd`."
    )
    eps: Positive = Field(default=1e-8, description="What AdamW adds to its denominator. Not for `sgd`.")
    weight_decay: NonNegative = Field(default=0.0, description="Weight decay. It skips norms and biases.")
    schedule: Literal["cosine", "constant", "linear", "wsd"] = Field(
        default="cosine", description="The learning rate after the warmup. `wsd` holds it, then decays."
    )
    warmup_steps: NonNegativeInt = Field(default=0, description="Steps over which the learning rate rises.")
    warmup_ratio: Ratio | None = Field(
        default=None, description="The warmup as a share of the run, in place of `warmup_steps`."
    )
    min_lr_ratio: Ratio = Field(
        default=0.0, description="Where the decay ends, as a share of `lr`. Not for `constant`."
    )
    decay_ratio: Ratio = Field(default=0.1, description="The last share of a `wsd` run, over which it decays.")
    router_bias_rate: NonNegative = Field(
        default=0.0,
        description="How far a step moves the routers' correction bias towards even loads. DeepSeek-V3 used 0.001. "
        "0 freezes it.",
    )
    tower_lr: NonNegative | None = Field(
        default=None, description="The peak learning rate of the towers and their projectors, in place of `lr`."
    )

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        for key, ignored, reason in (
            ("betas", self.name == "sgd", "name"),
            ("eps", self.name == "sgd", "name"),
            ("decay_ratio", self.schedule != "wsd", "schedule"),
            ("min_lr_ratio", self.schedule == "constant", "schedule"),
            ("tower_lr", self.lr == 0, "lr"),
            ("warmup_steps", self.warmup_ratio is not None, "warmup_ratio"),
        ):
            if ignored and not self.is_default(key):
                raise ConfigError(f"{self.setting(key)} has no effect with {self.setting(reason)}. Remove one of them.")
        return self


class OutputConfig(Section):
    """What a run writes, and where it resumes. See docs/checkpoints.md."""

    prefix = "output."

    dir: Auto | Location = Field(
        default="auto",
        description="The run's folder. `auto` is `runs/<the config file's stem>`, or `runs/run` with no file.",
    )
    save_every: PositiveInt | None = Field(
        default=None, description="Steps between checkpoints. When set, the last step is saved too."
    )
    save_minutes: Positive | None = Field(default=30.0, description="Minutes between checkpoints. `null` is off.")
    keep: PositiveInt = Field(default=2, description="How many of the newest checkpoints to keep.")
    keep_every: PositiveInt | None = Field(default=None, description="Multiples of this step are never deleted.")
    resume: Literal["auto", "never"] | Location = Field(
        default="auto",
        description="`auto` goes on from the folder's newest whole checkpoint, `never` starts anew, and a path names "
        "a checkpoint.",
    )
    export: bool = Field(default=True, description="Write the trained model as a Hugging Face folder.")
    export_dtype: Literal["source", "fp32", "bf16", "fp16"] = Field(
        default="source", description="The exported weights' type. `source` is the type that they were loaded from."
    )
    merge_adapter: bool = Field(default=False, description="Export a whole model, with the adapters merged into it.")
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = Field(
        default=(), description="Where else metrics go: `tensorboard`, `wandb` or both."
    )
    samples: tuple[str, ...] = Field(default=(), description="Prompts to complete at each evaluation.")
    sample_tokens: PositiveInt = Field(default=64, description="The most tokens of such a completion.")

    @field_validator("report_to", "samples", mode="before")
    @classmethod
    def _allow_one(cls, value: Any) -> Any:
        return as_list(value)

    @model_validator(mode="after")
    def _refuse_length_without_samples(self) -> Self:
        if not self.samples and not self.is_default("sample_tokens"):
            raise ConfigError(f"{self.setting('sample_tokens')} has no effect without output.samples. Remove it.")
        if self.merge_adapter and not self.export:
            raise ConfigError("output.merge_adapter=true has no effect with output.export=false. Remove one.")
        return self


class EstimateConfig(Section):
    """What-ifs for estimates. Training does not read them. See docs/estimate.md."""

    prefix = "estimate."

    token_factor: Positive = Field(default=1.0, description="The busiest expert rank's tokens over an even share.")
    seq_chunks: Chunks = Field(default=1, description="Pieces in which a row passes through a pipeline.")
    low_memory_interleave: bool = Field(default=False, description="Assume the interleaved schedule's leaner form.")
    images: PositiveInt | None = Field(default=None, description="Images in each row, in place of the data's.")
    image_size: tuple[PositiveInt, PositiveInt] | None = Field(
        default=None, description="Their width and height in pixels, before the processor scales them."
    )


class RunConfig(Section):
    """Everything that describes a run."""

    model: ModelConfig = Field(description="Set model.path to a Hub name or a folder.")
    data: DataConfig = Field(default=DataConfig(), description="The records, and how they become rows.")
    objective: ObjectiveConfig = Field(default=ObjectiveConfig(), description="What the run minimises.")
    parallel: Strategy = Field(default=Strategy(), description="How the model is spread over ranks.")
    memory: MemoryConfig = Field(default=MemoryConfig(), description="Ways to trade time for memory.")
    train: TrainConfig = Field(default=TrainConfig(), description="The run's length, batches and arithmetic.")
    optimizer: OptimizerConfig = Field(default=OptimizerConfig(), description="The optimizer and its learning rate.")
    output: OutputConfig = Field(default=OutputConfig(), description="What the run writes.")
    estimate: EstimateConfig = Field(default=EstimateConfig(), description="What-ifs for estimates.")

    @field_validator("*", mode="before")
    @classmethod
    def _allow_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _refuse_evaluation_without_data(self) -> Self:
        if self.train.eval_every is not None and self.data.eval is None and not self.output.samples:
            raise ConfigError(
                f"{self.train.setting('eval_every')} has nothing to evaluate. "
                "Set data.eval to a source or to a share such as 0.02, or remove train.eval_every."
            )
        return self

    @model_validator(mode="after")
    def _refuse_distilling_without_teacher(self) -> Self:
        if self.objective.name == "distill" and not self.objective.teacher:
            raise ConfigError(
                "objective.name=distill needs a teacher. Set objective.teacher to a Hub name or a folder."
            )
        return self

    @model_validator(mode="after")
    def _refuse_router_bias_under_adapter(self) -> Self:
        if self.optimizer.router_bias_rate and self.model.lora:
            raise ConfigError(
                f"{self.optimizer.setting('router_bias_rate')} changes the routers' correction bias, which an adapter "
                "cannot hold. Remove it, or train in full, without model.lora."
            )
        return self

    @model_validator(mode="after")
    def _refuse_graph_of_changing_steps(self) -> Self:
        cause = why_no_graph(self.parallel, self.memory)
        if self.optimizer.router_bias_rate:
            cause = BIAS_COUNTS_TOKENS
        if self.objective.name != "sft":
            cause = f"the shapes of objective.name={self.objective.name} follow each step's documents"
        if self.train.cuda_graphs is True and cause:
            raise graph_refusal(cause)
        return self

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values for keys such as `train.steps`. They are not checked."""
        config = self
        for key, value in values.items():
            name, _, field = key.partition(".")
            config = config.model_copy(update={name: getattr(config, name).model_copy(update={field: value})})
        return config
