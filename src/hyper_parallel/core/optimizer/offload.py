"""Optimizer state that lives on the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyper_parallel.core.host_copies import Copies
from hyper_parallel.platform import get_platform

States = dict[str, dict[str, Tensor]]
"""The state of some parameters, by their names."""


def visit_device(batches: Sequence[States], update: Callable[[States], None], device: torch.device) -> None:
    """Run `update` on a device copy of each batch, while the next one arrives and the one before goes back."""
    platform = get_platform(device.type)

    def fetch(states: States) -> tuple[States, Copies]:
        on_device = {
            name: {key: torch.empty_like(value, device=device) if value.ndim else value for key, value in state.items()}
            for name, state in states.items()
        }
        return on_device, Copies(platform, _travelling(on_device), _travelling(states))

    upcoming, leaving = fetch(batches[0]), Copies(platform, [], [])
    for index, states in enumerate(batches):
        on_device, arriving = upcoming
        if index + 1 < len(batches):
            upcoming = fetch(batches[index + 1])
        arriving.wait()
        update(on_device)
        leaving.wait()
        leaving = Copies(platform, _travelling(states), _travelling(on_device))
    leaving.wait()
    platform.finish_side_stream()  # the host may read the state next, for a checkpoint


def _travelling(states: States) -> list[Tensor]:
    """Scalars, such as a count of steps, stay where the update needs them."""
    return [value for state in states.values() for value in state.values() if value.ndim]
