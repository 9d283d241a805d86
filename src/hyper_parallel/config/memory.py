"""The `memory` section."""

from typing import Literal

from pydantic import Field

from hyper_parallel.config.section import Section
from hyper_parallel.config.values import Auto, Positive

BlockPart = Literal["attention", "mlp", "norm"]
BlockRecompute = Literal["none", "selective", "full", BlockPart] | tuple[BlockPart, ...]


class MemoryConfig(Section):
    """Ways to trade time for memory."""

    prefix = "memory."

    recompute: Auto | BlockRecompute | tuple[BlockRecompute, ...] = Field(
        default="auto",
        description="Activations to compute again in the backward pass: none, selective, full, a list of attention, "
        "mlp and norm, or a list with one of these for each block. auto is the least that fits.",
    )
    swap: Literal["none", "attention", "blocks", "auto"] = Field(
        default="none", description="Activations to park in host memory."
    )
    offload: Literal["none", "optimizer", "all"] = Field(default="none", description="State to keep in host memory.")
    loss: Literal["chunked", "full"] = Field(
        default="chunked", description="chunked never builds the full logits. full is the model's own loss."
    )
    budget_gib: Positive | Auto = Field(default="auto", description="What `auto` settings may use on a device.")
