"""From a model and a strategy to a plan."""

from torch import nn

from hyper_parallel.config import MemoryConfig, Strategy, refuse_unbuilt_sections
from hyper_parallel.distributed.mesh import resolve_degrees
from hyper_parallel.distributed.plan import ParameterPlan, Plan
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.structure import find_blocks, stock_model


class ShardingPlanner:
    def __init__(self, strategy: Strategy, world_size: int, memory: MemoryConfig | None = None) -> None:
        self.memory = memory or MemoryConfig()
        refuse_unbuilt_sections(strategy, self.memory)
        self.strategy = resolve_degrees(strategy, world_size)

    def plan(self, model: nn.Module) -> Plan:
        """`model` may be on the meta device, and is not changed."""
        _refuse_dropped_blocks(model, self.strategy)
        blocks = find_blocks(model)
        unit_of = {param: name for name, block in reversed(blocks.items()) for param in block.parameters()}
        return Plan(
            architecture=type(stock_model(model)).__name__,
            strategy=self.strategy,
            memory=self.memory,
            blocks=tuple(blocks),
            parameters={
                name: ParameterPlan(
                    shape=tuple(param.shape), trainable=param.requires_grad, unit=unit_of.get(param, "")
                )
                for name, param in model.named_parameters()
            },
        )


def _refuse_dropped_blocks(model: nn.Module, strategy: Strategy) -> None:
    config = stock_model(model).config.get_text_config(decoder=True)
    for field in ("layerdrop", "decoder_layerdrop"):
        if getattr(config, field, 0) and strategy.dp_replicate * int(strategy.dp_shard) > 1:
            raise ConfigError(
                f"The model's {field}={getattr(config, field)} skips blocks at random, but all ranks must run "
                f"the same blocks. Set model.overrides.{field}=0.0."
            )
