"""Balancing experts without a loss (Wang et al., 2024): each router's correction bias moves against its load."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from peft import PeftModel
from torch import Tensor, nn

from hyper_parallel.blueprint import Blueprint
from hyper_parallel.config import OptimizerConfig
from hyper_parallel.core.communication.collectives import groups_of, reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.analysis.router_biases import find_router_biases
from hyper_parallel.models.loads import Loads, RouterBias
from hyper_parallel.models.structure import stock_model
from hyper_parallel.models.transformers_private import keep_in_fp32
from hyper_parallel.platform import get_platform

logger = logging.getLogger(__name__)


def settle_router_biases(blueprint: Blueprint) -> list[RouterBias]:
    """Find them before the model is built. No optimizer gets them, and those that are to move become fp32."""
    settings, stock = blueprint.config.optimizer, blueprint.source.stock
    rate, setting = settings.router_bias_rate, settings.setting("router_bias_rate")
    refusal = f"{setting} does not work on {type(stock).__name__}, because"
    try:
        biases = find_router_biases(stock)
    except Exception as error:  # the model's own code, run in a way that it was not written for
        if not rate:
            return []
        cause = f"it cannot be traced without its weights ({type(error).__name__}: {error})"
        raise ConfigError(f"{refusal} {cause}. Remove that key.") from error
    if rate and not biases:
        raise ConfigError(
            f"{refusal} it has no router with a correction bias. Remove that key. If the model has a balance loss, "
            "model.overrides.output_router_logits=true turns that on."
        )
    for bias in (each for each in biases if rate and not each.is_countable):
        raise ConfigError(
            f"{refusal} {bias.module} hides some of the choices that {bias.name} steers. Remove that key."
        )
    if isinstance(blueprint.model, PeftModel):
        if rate:
            raise ConfigError(f"{setting} changes weights that an adapter cannot hold. Remove it, or train in full.")
        return biases
    tensors = blueprint.model.state_dict(keep_vars=True)
    for tensor in (tensors[bias.name] for bias in biases):
        tensor.requires_grad_(False)
        if rate:  # in bf16, a step of 0.001 is lost on a bias of 0.5
            tensor.data = tensor.data.float()
    if rate:  # whatever model.freeze says of their routers
        blueprint.source.frozen -= {bias.name for bias in biases}
    for each in (stock, stock_model(blueprint.model)) if rate else ():
        keep_in_fp32(each, [bias.name for bias in biases])
    return biases


def describe_router_biases(biases: Sequence[RouterBias], settings: OptimizerConfig) -> None:
    if not biases:
        return
    subject = f"The routers' correction bias ({biases[0].name.rpartition('.')[2]})"
    if settings.router_bias_rate:
        logger.info("%s follows the experts' loads, by %g a step.", subject, settings.router_bias_rate)
    else:
        logger.info("%s is frozen. In full training, optimizer.router_bias_rate=0.001 updates it.", subject)


class Balancer:
    """Make it on every rank, before the first step. A rank of a pipeline has only its own stages' routers."""

    def __init__(self, model: nn.Module, biases: Sequence[RouterBias], rate: float) -> None:
        self._parallelism, self._rate = parallelism_of(model), rate
        tensors = model.state_dict(keep_vars=True)
        own = [bias for bias in biases if bias.name in tensors]
        self._biases = [tensors[bias.name] for bias in own]
        self._loads = Loads(model, own, get_platform().device)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around one step's forwards."""
        self._loads.counts.zero_()
        self._parallelism.language_model.loads = self._loads
        try:
            yield
        finally:
            self._parallelism.language_model.loads = None

    @torch.no_grad()
    def update(self, casts: Mapping[Tensor, Tensor]) -> None:
        """`casts` are those of `casting_back`."""
        if self._biases:  # the `tp` ranks have all counted the same tokens
            reduce_over(self._loads.counts, groups_of(self._parallelism.meshes.sharding))
        for bias, loads in zip(self._biases, self._loads.by_router, strict=True):
            layout, local = layout_of(bias), local_of(bias)
            directions = torch.empty_like(local)
            layout.take((loads.sum() - len(loads) * loads).sign().view(layout.shape), directions)
            local.add_(directions, alpha=self._rate)
            if bias in casts:
                casts[bias].copy_(local)
