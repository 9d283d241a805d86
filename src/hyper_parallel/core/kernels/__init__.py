"""Triton kernels. Import their modules only where `runs_triton` holds: each has a twin in plain torch."""

import logging
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and has_triton()


@cache
def has_triton() -> bool:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 8:
        return False
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # builds its launcher, with a C compiler
    except Exception as error:
        logger.warning("Triton does not work here (%s), so the loss and the optimizer use slower kernels.", error)
        return False
    return True
