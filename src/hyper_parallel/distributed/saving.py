"""What a parallel model says to a script that saves it as it would a stock one."""

import logging
from functools import partial

from torch import nn

from hyper_parallel.core.fully_shard.saving import guard_save_pretrained
from hyper_parallel.distributed.plan import Plan
from hyper_parallel.models.structure import stock_model

logger = logging.getLogger(__name__)

_ONLY_STAGES = (
    "Under parallel.pp, state_dict() holds only this rank's stages. Saved from one rank, it is not the whole model."
)


def guard_saving(model: nn.Module, plan: Plan) -> None:
    guard_save_pretrained(model, is_staged=plan.strategy.pp > 1)
    if plan.strategy.pp > 1:
        stock_model(model).register_state_dict_pre_hook(partial(_warn_of_stages, [_ONLY_STAGES]))


def _warn_of_stages(unsaid: list[str], _module: nn.Module, _prefix: str, keep_vars: bool) -> None:
    if unsaid and not keep_vars:  # our own callers ask for the parameters themselves
        logger.warning("%s", unsaid.pop())
