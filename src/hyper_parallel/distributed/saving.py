"""Saving a pipeline's stage from a script that takes it for the whole model."""

import logging
from functools import partial
from typing import Any, NoReturn

from torch import nn

from hyper_parallel.core.communication.collectives import groups_of
from hyper_parallel.core.fully_shard.saving import take_over_save_pretrained
from hyper_parallel.distributed.mesh import Meshes
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.errors import ConfigError

logger = logging.getLogger(__name__)

_ONLY_STAGES = (
    "Under parallel.pp, state_dict() holds only this rank's stages. For the whole model, use save_pretrained."
)


def guard_saving(model: nn.Module, plan: Plan, meshes: Meshes) -> None:
    for pipeline in groups_of(meshes.named["pp"]):
        take_over_save_pretrained(model, pipeline)
        plan.anatomy.stock_in(model).register_state_dict_pre_hook(partial(_warn_of_stages, [_ONLY_STAGES]))
        for name in (name for name in ("merge_and_unload", "merge_adapter") if hasattr(model, name)):
            vars(model)[name] = _refuse_merging


def _refuse_merging(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise ConfigError(
        "Under parallel.pp, a rank has only its stages, so peft cannot merge the adapters. "
        "Save them with save_pretrained, and merge them in one process."
    )


def _warn_of_stages(unsaid: list[str], _module: nn.Module, _prefix: str, keep_vars: bool) -> None:
    if unsaid and not keep_vars:  # our own callers ask for the parameters themselves
        logger.warning("%s", unsaid.pop())
