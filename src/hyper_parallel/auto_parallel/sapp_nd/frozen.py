"""The forwards without gradients that come before a step's own passes: of a reference, a teacher, or the policy."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hyper_parallel.auto_parallel.sapp_nd.engines import Engine
from hyper_parallel.auto_parallel.sapp_nd.job import Job, Layer
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.formulas import Formulas
from hyper_parallel.auto_parallel.sapp_nd.pricing import Model, Pricing
from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.batch import Batch, Records
from hyper_parallel.config import RunConfig
from hyper_parallel.distributed.planning.pipeline import resolve_layers
from hyper_parallel.distributed.step.frozen import MOST_PADDING
from hyper_parallel.errors import ConfigError
from hyper_parallel.frozen_settings import (
    STARTING_MODEL,
    FrozenNeeds,
    frozen_config,
    frozen_model_settings,
    frozen_needs,
    frozen_setting,
    named_in_errors,
    why_not_cached,
)
from hyper_parallel.models.language_model import HEAD_INPUT
from hyper_parallel.objectives import Objective, Outputs
from hyper_parallel.objectives.base import Share, Totals


class Scorer(NamedTuple):
    """A model that runs without gradients."""

    role: str
    """`reference`, `teacher` or `policy`."""
    pricing: Pricing
    """The policy's, for one with its architecture that holds nothing of its own in a step."""
    passes: int
    """Over a step's rows. A cached reference has none."""
    is_resident: bool
    """Whether it has weights of its own beside the policy's."""

    def counts_beside(self, counts: Sequence[int]) -> Sequence[int]:
        """The blocks of its stages, for these of the policy's."""
        truncated = self.pricing.truncated
        if len(truncated.blocks) == sum(counts):
            return counts
        even = resolve_layers(self.pricing.job.strategy, len(truncated.blocks), truncated.architecture)
        return tuple(map(int, even.pp_layers))

    def total(self, measure: Callable[[Layer], float]) -> float:
        """Over all its layers."""
        pricing = self.pricing
        blocks = (measure(pricing.block(kind, "none")) * n for kind, n in Counter(pricing.truncated.kinds).items())
        return sum(map(measure, pricing.entry())) + sum(blocks) + measure(pricing.head)

    def resident(self, layer: Layer) -> float:
        """What one of its layers holds during the policy's passes."""
        engine = self.pricing.engine
        weights = sum(unit.weights for unit in layer.units) * (not engine.is_offloaded)
        return (weights + sum(map(engine.gathered, layer.units)) * (engine.strategy.zero < 3)) * self.is_resident


def needs_of(model: Model, job: Job) -> FrozenNeeds:
    needs = frozen_needs(job.config.model_copy(update={"parallel": job.strategy}), model.objective)
    return needs._replace(is_cached=True) if job.has_chosen_cache else needs


def cache_makes_room(model: Model, job: Job) -> bool:
    """Whether the job has a reference in memory that could be cached."""
    return "reference" in needs_of(model, job).in_memory and not why_not_cached(job.config, model.objective)


def with_cache(model: Model, job: Job) -> Job | None:
    """What `auto` turns to when there is no room for two models."""
    is_open = job.config.objective.precompute_ref_log_probs == "auto" and cache_makes_room(model, job)
    return replace(job, has_chosen_cache=True) if is_open else None


def scorers_of(policy: Pricing) -> list[Scorer]:
    """In the order of their passes. It refuses a strategy that one of them cannot take."""
    model, job = policy.model, policy.asked
    if not {"reference_logprobs", "divergence"} & {*model.objective.needs}:
        return []
    needs, extra, scorers = needs_of(model, job), int(model.objective.scores_mismatched), []
    if needs.has_reference:
        is_resident = "reference" in needs.in_memory
        is_other = needs.reference and (is_resident or needs.reference != STARTING_MODEL)
        pricing = _pricing(policy, "reference", str(needs.reference)) if is_other else policy
        scorers += [Scorer("reference", pricing, (not needs.is_cached) + extra, is_resident)]
        scorers += [Scorer("policy", policy, 1, False)] * extra
    if needs.teacher:
        scorers += [Scorer("teacher", _pricing(policy, "teacher", needs.teacher), 1, True)]
    return scorers


def frozen_model(policy: Model, config: RunConfig, role: str, path: str) -> Model:
    def build() -> Model:
        reading = _Reading((HEAD_INPUT if role == "teacher" else "logprobs",), policy.objective.records)
        terms = {term: formula for term in Term if (formula := policy.formulas.terms.get(term.when_frozen))}
        with named_in_errors(config, path):
            model = Model.of(frozen_config(config, path), reading, policy.engine, Formulas(terms=terms), trains=False)
        size, own_size = (each.truncated.text_config.vocab_size for each in (model, policy))
        if abs(size - own_size) > MOST_PADDING:
            raise ConfigError(
                f"{frozen_setting(config, path)} has another vocabulary than {config.model.path}: its head has "
                f"{size:,} tokens, and the model's {own_size:,}. Use a model with the same tokenizer."
            )
        return model._replace(images=policy.images)

    return policy.memo.once((role, path), build)


def check_engine(engine: Engine, needs: FrozenNeeds) -> None:
    if engine.name != "hyper_parallel" and (needs.teacher or (needs.has_reference and not needs.is_cached)):
        role = "teacher" if needs.teacher else "reference"
        raise ConfigError(f"--engine {engine.name} cannot be priced with a {role} in the step. Leave --engine out.")


def _pricing(policy: Pricing, role: str, path: str) -> Pricing:
    job = policy.asked
    model = frozen_model(policy.model, job.config, role, path)
    sections = {"model": frozen_model_settings(job.config, path), "parallel": job.strategy}
    config = frozen_config(job.config.model_copy(update=sections), STARTING_MODEL)  # which builds no model
    ep = job.strategy.ep if any(model.truncated.experts.values()) else 1
    strategy = config.parallel.model_copy(update={"ep": ep, "pp_layers": "auto", "pp_chunks": job.strategy.chunks})
    with named_in_errors(job.config, path):
        return Pricing(model, replace(job, config=config, strategy=strategy, swap="none"))


@dataclass
class _Reading(Objective):
    """What a step asks of a frozen model."""

    needs: Sequence[str]
    records: Records

    def loss(self, outputs: Outputs, batch: Batch, totals: Totals) -> Share:
        raise TypeError("A frozen model has no loss.")
