"""Optimizers that treat each value alone, and so need nothing from other ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hyper_parallel.core.optimizer.base import Optimizer


class SGD(Optimizer):
    def _update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], lr: float) -> None:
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
    ) -> None:
        super().__init__(params, weight_decay)
        self.betas, self.eps = betas, eps

    def _update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], lr: float) -> None:
        is_fused = all(weight.device.type in ("cpu", "cuda") for weight in weights.values())
        for name, weight in weights.items():
            if name not in self.state:
                self.state[name] = {
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                    "step": torch.zeros((), dtype=torch.float32, device=weight.device if is_fused else "cpu"),
                }
        states = [self.state[name] for name in weights]
        adamw(
            list(weights.values()),
            list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=is_fused or None,
            amsgrad=False,
            maximize=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=self.weight_decay,
            eps=self.eps,
        )
