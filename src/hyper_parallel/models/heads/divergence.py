"""The divergence between a teacher's distribution and the model's, a chunk at a time from both heads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Divergence:
    """The generalised JSD of GKD (Agarwal et al., 2024). At `beta` 0 it is the forward KL, and at 1 the reverse."""

    beta: float = 0.0
    temperature: float = 1.0
    cross_entropy_weight: float | None = None
    """If the loss is known to be a multiple of `lerp(divergence.sum(), -logprobs.sum(), cross_entropy_weight)`.

    The gradient is then computed in forward, while each chunk's logits are at hand.
    """
