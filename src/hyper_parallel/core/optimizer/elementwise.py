"""Optimizers that treat each value alone, and so need nothing from other ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hyper_parallel.core.optimizer.base import Optimizer, States


class SGD(Optimizer):
    def _update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], states: States, lr: float) -> None:
        for name, weight in weights.items():
            if self.weight_decay:
                weight.mul_(1 - lr * self.weight_decay)
            weight.add_(gradients[name], alpha=-lr)


class AdamW(Optimizer):
    def __init__(
        self,
        params: Mapping[str, nn.Parameter],
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        offload: bool = False,
    ) -> None:
        super().__init__(params, weight_decay, offload)
        self.betas, self.eps = betas, eps

    def _initial_state(self, weight: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=weight.device if _can_fuse(weight) else "cpu")
        return {"exp_avg": self._zeros_like(weight), "exp_avg_sq": self._zeros_like(weight), "step": step}

    def _update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], states: States, lr: float) -> None:
        adamw(
            list(weights.values()),
            list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states.values()],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states.values()],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states.values()],
            fused=all(map(_can_fuse, weights.values())) or None,
            amsgrad=False,
            maximize=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=self.weight_decay,
            eps=self.eps,
        )


def _can_fuse(weight: Tensor) -> bool:
    return weight.device.type in ("cpu", "cuda")
