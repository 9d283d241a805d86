"""Letting an optimizer write the weights that compute reads, while it has their masters at hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from torch import Tensor, nn

from hyper_parallel.core.fully_shard.module import HSDPModule, scheduler_of


@contextmanager
def casting_back(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Gives, for the parameters that this rank keeps whole in another type, that copy.

    Whoever changes such a parameter in the block writes its copy too, and nobody changes it between the block and
    the next forward, which then casts nothing. A shard that travels is cast on its way into the message anyway.
    """
    copies = {unit: unit.casts() for unit in scheduler_of(cast(HSDPModule, model)).units}
    yield {param: copy for of_unit in copies.values() for param, copy in (of_unit or {}).items()}
    for unit, of_unit in copies.items():
        unit.is_up_to_date = of_unit is not None
