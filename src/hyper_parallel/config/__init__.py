"""The typed run config. Nothing here imports torch, so a mistake in a config is reported at once."""

from hyper_parallel.config.data import DataConfig, Source
from hyper_parallel.config.files import dump_config, load_config
from hyper_parallel.config.memory import MemoryConfig
from hyper_parallel.config.model import LoraSettings, ModelConfig
from hyper_parallel.config.objective import ObjectiveConfig
from hyper_parallel.config.parallel import Strategy
from hyper_parallel.config.run import EstimateConfig, OptimizerConfig, OutputConfig, RunConfig, TrainConfig
from hyper_parallel.released import refuse_unbuilt, refuse_unbuilt_sections

__all__ = [
    "DataConfig",
    "EstimateConfig",
    "LoraSettings",
    "MemoryConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "OutputConfig",
    "RunConfig",
    "Source",
    "Strategy",
    "TrainConfig",
    "dump_config",
    "load_config",
    "refuse_unbuilt",
    "refuse_unbuilt_sections",
]
