"""Keeping ranks in step while they run unequal numbers of forwards, as in `generate`."""

from collections.abc import Sequence

import torch
from torch.distributed import ProcessGroup, ReduceOp

from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.fully_shard.unit import Unit
from hyper_parallel.errors import RunError


class Lockstep:
    """Ranks at work announce each gather. Ranks that have finished take part in it, and compute nothing."""

    def __init__(self, units: Sequence[Unit], groups: Sequence[ProcessGroup]) -> None:
        self._units, self._groups = units, groups

    def announce(self, unit: Unit) -> None:
        self._agree(self._units.index(unit))

    def serve_others(self) -> None:
        """Return once every rank has finished."""
        while (unit := self._agree(None)) is not None:
            unit.invalidate()
            unit.gather()
            unit.reshard()

    def _agree(self, index: int | None) -> Unit | None:
        votes = torch.tensor([-1, -len(self._units)] if index is None else [index, -index], device="cpu")
        highest, negated_lowest = reduce_over(votes, self._groups, ReduceOp.MAX).tolist()
        if highest < 0:
            return None
        if highest != -negated_lowest:
            raise RunError(
                f"One rank ran {self._units[highest].name} while another ran {self._units[-negated_lowest].name}. "
                "Do not shard a module that ranks call unequally on its own: leave it to the root."
            )
        return self._units[highest]
