"""Formulas that replace what the estimator would trace or count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.activations import ActivationBytes
from hyper_parallel.auto_parallel.sapp_nd.terms import Bytes, Term
from hyper_parallel.config import Strategy
from hyper_parallel.errors import ConfigError, one_of

KINDS = ("towers", "embedding", "dense", "moe", "head")
SCHEDULES = ("1f1b", "gpipe", "interleaved", "zbv")


@dataclass(frozen=True)
class LayerShape:
    """What a formula is told."""

    kind: str
    config: Any
    """The model's, of its text part."""
    strategy: Strategy
    rows: int
    length: int
    """Of a whole row."""
    recompute: Any = "none"


@dataclass(frozen=True)
class Formulas:
    layers: Mapping[str, Callable[[LayerShape, Bytes], Bytes]] = field(default_factory=dict)
    """By kind of layer: from the traced bytes that it keeps for one micro-batch, to those to use."""
    terms: Mapping[Term, Callable[[LayerShape, float], float]] = field(default_factory=dict)
    """From a layer's bytes of a term, to those to use."""
    in_flight: Mapping[str, Callable[[int, int, int], float]] = field(default_factory=dict)
    """By schedule: from a pipeline rank, the ranks and the micro-batches, to how many that rank holds at most."""

    def __post_init__(self) -> None:
        for name, known in (("layers", KINDS), ("terms", list(Term)), ("in_flight", SCHEDULES)):
            for key in getattr(self, name).keys() - set(known):
                raise ConfigError(f"Formulas.{name} has a formula for {key!r}. Its keys may be {one_of(known)}.")

    def term(self, shape: LayerShape, term: Term, size: float) -> float:
        return self.terms[term](shape, size) if size and term in self.terms else size

    def activations(self, shape: LayerShape, traced: ActivationBytes) -> ActivationBytes:
        if shape.kind in self.layers:
            kept = self.layers[shape.kind](shape, dict(traced.kept))

            def around(peak: Bytes) -> Bytes:
                beyond = {term: max(size - traced.kept.get(term, 0), 0) for term, size in peak.items()}
                return {term: beyond.get(term, 0) + kept.get(term, 0) for term in beyond | kept}

            swapped = {term: min(size, kept.get(term, 0)) for term, size in traced.swapped.items()}
            pinned = {term: size * swapped[term] / traced.swapped[term] for term, size in traced.pinned.items()}
            peaks = around(traced.forward_peak), around(traced.backward_peak)
            traced = ActivationBytes(kept, *peaks, traced.postponed, swapped, pinned)
        if not self.terms:
            return traced
        parts = {part.name: getattr(traced, part.name) for part in fields(traced)}
        return replace(traced, **{n: {t: self.term(shape, t, s) for t, s in part.items()} for n, part in parts.items()})
