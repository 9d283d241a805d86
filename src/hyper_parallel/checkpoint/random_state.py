"""The generators that dropout draws from on this rank."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hyper_parallel.platform import get_platform


def random_states() -> dict[str, Tensor]:
    """By type of device."""
    kinds = dict.fromkeys(("cpu", get_platform().device_type))
    return {kind: (torch if kind == "cpu" else torch.get_device_module(kind)).get_rng_state() for kind in kinds}


def set_random_states(states: Mapping[str, Tensor]) -> None:
    for kind, state in states.items():
        (torch if kind == "cpu" else torch.get_device_module(kind)).set_rng_state(state)
