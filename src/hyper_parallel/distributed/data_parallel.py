"""Sharding a planned model over the data and context ranks."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.distributed import ReduceOp

from hyper_parallel.core.collectives import broadcast_over, groups_of, reduce_over
from hyper_parallel.core.fully_shard.api import fully_shard
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.distributed.activations.apply import offload_policy
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.models.structure import fp32_parameters


@torch.no_grad()
def agree_on_weights(model: nn.Module, meshes: Meshes) -> None:
    """Give all ranks the weights of the first, since each may have drawn its new layers from another seed."""
    tensors = list({id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}.values())
    is_on_meta = torch.tensor([tensor.is_meta for tensor in tensors], dtype=torch.int32, device="cpu")
    for tensor, anywhere in zip(tensors, reduce_over(is_on_meta, groups_of(meshes.named), ReduceOp.MAX), strict=True):
        if not anywhere:
            broadcast_over(tensor, groups_of(meshes.named))


def shard_data_parallel(model: nn.Module, plan: Plan, meshes: Meshes, mp_policy: MixedPrecisionPolicy) -> None:
    shard = partial(
        fully_shard,
        mesh=meshes.sharding,
        level=plan.strategy.zero,
        offload_policy=offload_policy(plan),
        transport=plan.strategy.transport,
        uncast_params=fp32_parameters(model),
    )
    # Between blocks the model keeps its own types, such as a residual stream in fp32.
    inner_policy = replace(mp_policy, cast_forward_inputs=False, output_dtype=None)
    for name in plan.blocks:
        is_last = name == plan.blocks[-1]  # backward needs it straight away
        shard(model.get_submodule(name), mp_policy=inner_policy, reshard_after_forward=False if is_last else None)
    shard(model, mp_policy=mp_policy)
