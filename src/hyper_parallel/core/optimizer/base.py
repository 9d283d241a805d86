"""What all optimizers share: parameters and state by name, and updates on local tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hyper_parallel.core.torch_private import local_of


class Optimizer(ABC):
    def __init__(self, params: Mapping[str, nn.Parameter], weight_decay: float = 0.0) -> None:
        self.params, self.weight_decay = dict(params), weight_decay
        self.state: dict[str, dict[str, Tensor]] = {}
        """By parameter name. A tensor that is not a scalar has its parameter's layout."""

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """A parameter without a gradient is neither updated nor decayed."""
        gradients = {name: local_of(param.grad) for name, param in self.params.items() if param.grad is not None}
        if gradients:
            self._update({name: local_of(self.params[name]) for name in gradients}, gradients, lr)

    @abstractmethod
    def _update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], lr: float) -> None: ...
