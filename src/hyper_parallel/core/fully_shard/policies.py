"""Options of `fully_shard`. torch's classes of the same names are accepted too."""

from dataclasses import dataclass

import torch


@dataclass
class MixedPrecisionPolicy:
    """Shards, their gradients and so the optimizer keep the parameters' own types whatever is set here."""

    param_dtype: torch.dtype | None = None
    """The type that floating-point parameters are gathered and computed in."""
    reduce_dtype: torch.dtype | None = None
    """The type that gradients are accumulated and averaged in; by default the one they are computed in."""
    output_dtype: torch.dtype | None = None
    """The type that the module's floating-point outputs are cast to."""
    cast_forward_inputs: bool = True
    """Whether the module's floating-point inputs are cast to `param_dtype`."""


@dataclass
class OffloadPolicy:
    """Keep everything on the device."""


@dataclass
class CPUOffloadPolicy(OffloadPolicy):
    """Keep shards and their gradients on the host, so that the optimizer's state and step are there too."""

    pin_memory: bool = True
    """Pinned memory lets copies overlap with compute, but the host cannot page it out."""
