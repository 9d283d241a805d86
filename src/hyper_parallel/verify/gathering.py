"""Bringing what the ranks have computed to the first, which compares it."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ReduceOp

from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.apply import parallelism_of


def whole_gradients(model: nn.Module) -> Mapping[str, list[Tensor]]:
    """On the first rank: the lowest and the highest value that any replica has of each gradient."""
    gradients, pipeline = {}, parallelism_of(model).meshes.named["pp"]
    leads_stage = int(pipeline.mesh[0]) == 0
    for name, param in model.named_parameters():
        if param.grad is not None:
            layout, local = layout_of(param), local_of(param.grad)
            extremes = [reduce_over(local.clone(), layout.copied_over, op) for op in (ReduceOp.MIN, ReduceOp.MAX)]
            wholes = [layout.assemble(each, owner=0) for each in extremes[: 2 if layout.copied_over else 1]]
            if leads_stage:
                gradients[name] = [whole.cpu() for whole in wholes]
    if not leads_stage or pipeline.size() == 1:
        return gradients
    return {name: each for of_stage in gathered(gradients, pipeline.get_group()) for name, each in of_stage.items()}


def gathered(value: Any, group: Any) -> list[Any]:
    """Each rank's `value` on the first, and none on the others."""
    values: list[Any] = [None] * group.size() if group.rank() == 0 else []
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values
