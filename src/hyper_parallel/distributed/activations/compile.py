"""Compiling a module's forward, inside its hooks and any other wrapper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from hyper_parallel.core.activation_memory.policy import CheckpointPolicy, OperatorPolicy
from hyper_parallel.core.activation_memory.wrapper import ForwardWrapper
from hyper_parallel.core.torch_private import (
    compile_graph,
    is_compiler_failure,
    prefer_oldest_compiled_graphs,
    tracing_settings,
)
from hyper_parallel.errors import ConfigError

BACKEND = "inductor"

# torch stops compiling a function after 8 graphs, and all parts, masks and lengths here share a few functions.
_GRAPHS_PER_FUNCTION = 64


class Compiled(ForwardWrapper):
    """Only training is compiled. The loss's probe, evaluation and generation would each cost graphs of their own.

    With a `policy`, the compiled backward itself recomputes what that does not keep.
    """

    def __init__(self, module: nn.Module, policy: OperatorPolicy | None = None) -> None:
        super().__init__(module)
        # A recomputation must run the graph that its forward ran, though a more general one may have come since.
        prefer_oldest_compiled_graphs()
        self._run = torch.compile(_run, backend=_Backend(BACKEND, policy))

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        try:
            with tracing_settings(_GRAPHS_PER_FUNCTION):
                return self._run(self.__wrapped__, args, kwargs)
        except Exception as error:
            if not is_compiler_failure(error):
                raise
            reason = " ".join(str(error).strip().splitlines()[:2])
            raise ConfigError(
                f"{type(self.module).__name__} cannot be compiled here ({reason}). Use train.compile=false."
            ) from error


def _run(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


@dataclass(frozen=True)
class _Backend:
    """Modules with equal backends share their graphs."""

    name: str
    policy: OperatorPolicy | None

    def __call__(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        return compile_graph(self.name, graph, inputs, self._is_recomputed if self.policy else None)

    def _is_recomputed(self, operator: Any) -> bool:
        assert self.policy is not None
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        return not is_random and self.policy(None, operator) is CheckpointPolicy.MUST_RECOMPUTE
