"""Sharding a planned model over the data and context ranks."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.tensor import Shard

from hyper_parallel.core.collectives import broadcast_over, groups_of, reduce_over
from hyper_parallel.core.fully_shard.api import HSDPModule, fully_shard
from hyper_parallel.core.fully_shard.policies import MixedPrecisionPolicy
from hyper_parallel.distributed.activations.apply import offload_policy
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.models.structure import fp32_parameters
from hyper_parallel.platform import get_platform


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
        level=plan.strategy.zero,
        offload_policy=offload_policy(plan),
        transport=plan.strategy.transport,
        uncast_params=fp32_parameters(model),
    )
    # Between blocks the model keeps its own types, such as a residual stream in fp32.
    inner_policy, rank = replace(mp_policy, cast_forward_inputs=False, output_dtype=None), get_platform().get_rank()
    for layer in plan.experts_of(rank):
        experts = model.get_submodule(layer.name)
        shard(
            experts,
            mesh=meshes.expert_sharding,
            mp_policy=inner_policy,
            shard_placement_fn=partial(_even_placement, meshes.expert_sharding.size(-1)),
            ignored_params=[param for name, param in experts.named_parameters() if name not in layer.splits],
        )
        # Their gradients come from the tokens of all `ep` ranks.
        cast(HSDPModule, experts).set_gradient_divide_factor(meshes.sharding.size())
    for name in plan.blocks_of(rank):
        is_last = name == plan.blocks[-1]  # backward needs it straight away
        block = model.get_submodule(name)
        shard(block, mesh=meshes.sharding, mp_policy=inner_policy, reshard_after_forward=False if is_last else None)
    shard(model, mesh=meshes.sharding, mp_policy=mp_policy)


def _even_placement(ranks: int, param: nn.Parameter) -> Shard:
    """A rank may be left with fewer experts than there are ranks to shard them over."""
    return Shard(next((dim for dim, size in enumerate(param.shape) if size % ranks == 0), 0))
