"""Keeping the adapters of a tied embedding and head equal.

In peft they are two parameters on one memory. Each has its own gradient and optimizer state, and both updates reach
both. Here each is split as its layer is, maybe on another stage, so the updates are exchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hyper_parallel.core.communication.collectives import groups_of, reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.models.building.lora import tied_factors
from hyper_parallel.platform import get_platform


@contextmanager
def sharing_tied_updates(model: nn.Module, casts: dict[Tensor, Tensor]) -> Iterator[None]:
    """Call on every rank, around the optimizers' step. `casts` are those of `casting_back`."""
    ties = tied_factors(model)
    own = dict(model.named_parameters()) if ties else {}
    before = {name: local_of(own[name]).detach().clone() for name in ties if name in own}
    yield
    for head, table in ties.items():
        parallelism = parallelism_of(model)
        total = torch.zeros(parallelism.plan.parameters[table].shape, device=get_platform().device)
        if table in own:
            total += _once(own[table], local_of(own[table]).detach().float()).to(total.device)
        if head in own:
            total += _once(own[head], local_of(own[head]).detach().float() - before[head]).to(total.device).T
        reduce_over(total, groups_of(parallelism.meshes.named["pp"]))
        for name, value in ((table, total), (head, total.T)):
            if name in own:
                layout_of(own[name]).take(value, local_of(own[name]))
                if own[name] in casts:
                    casts[own[name]].copy_(local_of(own[name]).detach())


def _once(param: Tensor, local: Tensor) -> Tensor:
    """The whole tensor; or zeros, on all but the first of several stages that hold it."""
    layout = layout_of(param)
    return layout.assemble(local) * (layout.staging is None or layout.staging.is_first_holder)
