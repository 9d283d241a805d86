"""Classes that a user might put in place of a model's."""

import torch
from torch import nn


class Norm(nn.Module):
    def __init__(self, hidden_size, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(hidden_size)), eps

    def forward(self, hidden):
        return nn.functional.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class SquashedMLP(MLP):
    def forward(self, x):
        return super().forward(x).tanh()


class LargerMLP(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.ones(1))
