"""Saving a pipeline's stage from a script that takes it for the whole model."""

import logging
from functools import partial

from torch import nn

from hyper_parallel.core.communication.collectives import groups_of
from hyper_parallel.core.fully_shard.saving import take_over_save_pretrained
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.plan import Plan

logger = logging.getLogger(__name__)

_ONLY_STAGES = (
    "Under parallel.pp, state_dict() holds only this rank's stages. For the whole model, use save_pretrained."
)


def guard_saving(model: nn.Module, plan: Plan, meshes: Meshes) -> None:
    for pipeline in groups_of(meshes.named["pp"]):
        take_over_save_pretrained(model, pipeline)
        plan.anatomy.stock_in(model).register_state_dict_pre_hook(partial(_warn_of_stages, [_ONLY_STAGES]))


def _warn_of_stages(unsaid: list[str], _module: nn.Module, _prefix: str, keep_vars: bool) -> None:
    if unsaid and not keep_vars:  # our own callers ask for the parameters themselves
        logger.warning("%s", unsaid.pop())
