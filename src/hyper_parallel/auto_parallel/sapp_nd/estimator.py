"""Memory and time of a run, from its config and the model's `config.json`."""

import copy
import json
from collections import Counter
from typing import Any, Self

from hyper_parallel.auto_parallel.device import Device
from hyper_parallel.auto_parallel.device_option import find_device
from hyper_parallel.auto_parallel.sapp_nd.choose import place
from hyper_parallel.auto_parallel.sapp_nd.engines import ENGINES
from hyper_parallel.auto_parallel.sapp_nd.frozen import check_engine, frozen_model, needs_of
from hyper_parallel.auto_parallel.sapp_nd.images.found import find_images, with_towers
from hyper_parallel.auto_parallel.sapp_nd.images.load import Images
from hyper_parallel.auto_parallel.sapp_nd.job import Job
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.formulas import Formulas
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.state import RankIndex, State
from hyper_parallel.auto_parallel.sapp_nd.placement import Placement
from hyper_parallel.auto_parallel.sapp_nd.pricing import Model, Pricing
from hyper_parallel.auto_parallel.sapp_nd.result import Estimate, frozen_costs, stage_memory
from hyper_parallel.auto_parallel.sapp_nd.terms import GIB, MemType
from hyper_parallel.config import RunConfig
from hyper_parallel.config.cuda_graphs import graph_refusal
from hyper_parallel.distributed.step.fixed import why_plan_is_not_fixed
from hyper_parallel.errors import ConfigError, one_of
from hyper_parallel.frozen_settings import frozen_needs
from hyper_parallel.models.building.stored_adapter import with_model_settled
from hyper_parallel.models.fp8_layers import check_fp8
from hyper_parallel.models.transformers_private import attention_implementation
from hyper_parallel.objectives import Objective, objective_for

_MOST_TYPED = 8  # entries of a list


def estimate(
    config: RunConfig,
    devices: int | None = None,
    device: Device | str = "h100",
    engine: str = "hyper_parallel",
    formulas: Formulas | None = None,
    objective: Objective | None = None,
) -> Estimate:
    """For `devices` ranks; by default for as few as the strategy needs. An `objective` replaces the config's."""
    devices = devices or config.parallel.fewest_ranks
    found = find_device(device, devices) if isinstance(device, str) else device
    return Estimator(config, found, engine, formulas, objective).estimate(devices)


class Estimator:
    """It traces the model once, for any number of strategies."""

    def __init__(
        self,
        config: RunConfig,
        device: Device | str = "h100",
        engine: str = "hyper_parallel",
        formulas: Formulas | None = None,
        objective: Objective | None = None,
        images: Images | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise ConfigError(f"--engine {engine} is unknown. Use {one_of(ENGINES)}.")
        self.device = find_device(device, config.parallel.fewest_ranks) if isinstance(device, str) else device
        if config.train.cuda_graphs is True:
            if self.device.type != "cuda":
                raise graph_refusal(f"it needs a CUDA card, and this estimate is for {self.device.type}")
            self.device = self.device.model_copy(update={"dispatch_us": 0.0})  # a replay is one call
        config = with_model_settled(config)
        objective = objective or objective_for(config.objective)
        images = images or find_images(config, objective)
        config = with_towers(config, images)
        self.given, config = config, ENGINES[engine].completed(config)
        if config.train.precision == "auto":
            config = config.with_values({"train.precision": "bf16-mixed" if self.device.is_accelerator else "fp32"})
        self.config = config
        teacher = frozen_needs(config, objective).teacher
        self.model = Model.of(config, objective, ENGINES[engine], formulas or Formulas())._replace(images=images)
        if teacher:
            width = frozen_model(self.model, config, "teacher", teacher).truncated.head_width
            self.model = self.model._replace(teacher_width=width)

    def with_values(self, values: dict[str, Any]) -> Self:
        """With the same traces, so only for keys that leave the model as it is."""
        other = copy.copy(self)
        other.given, other.config = self.given.with_values(values), self.config.with_values(values)
        if (optimizer := other.config.optimizer.name) != self.config.optimizer.name:
            _, has_masters = self.model.engine.types(self.config.train.precision)
            other.model = self.model._replace(state=State(self.model.truncated.model, has_masters, optimizer))
        return other

    def estimate(self, devices: int | None = None) -> Estimate:
        return self.report(self.place(Job.of(self.config, self.device, devices or self.config.parallel.fewest_ranks)))

    def place(self, job: Job) -> Placement:
        self.check(job)
        return place(self.model, job)

    def check(self, job: Job) -> None:
        self.model.engine(job).check()
        self.check_split(job)
        check_engine(self.model.engine(job), needs_of(self.model, job))
        self.model.truncated.check(job.strategy, job.config.memory)

    def check_split(self, job: Job) -> None:
        """What is refused whatever the stages and the shards are."""
        config, truncated = job.config, self.model.truncated
        self.model.engine(job).check_arithmetic()
        check_fp8(truncated.model, config.train.precision == "fp8", job.strategy.fp8_gather)
        if config.train.cuda_graphs is True:
            if config.data.packing and config.train.precision == "fp32":
                raise graph_refusal("no kernel reads the bounds of packed rows in fp32")
            if cause := why_plan_is_not_fixed(truncated.model, truncated.plan(job.strategy), config.data.packing):
                raise graph_refusal(cause)

    def state_bytes(self, placement: Placement, rank: int) -> dict[MemType, int]:
        """The exact weights, gradients and optimizer state that this library's engine gives one rank of the world."""
        job, pricing = placement.job, placement.pricing
        stage, within = divmod(rank, job.devices // job.strategy.pp)
        where = RankIndex(job.shards, within % job.strategy.tp, within // job.strategy.tp % job.shards)
        numbers = {name: index for index, name in enumerate(pricing.truncated.blocks)}
        layers = (layer for layers in placement.stages_of(stage).values() for layer in layers)
        units = [unit for layer in layers for unit in pricing.units(numbers.get(layer.name, layer.name), where)]
        return {
            MemType.MODEL_PARAM: sum(unit.weights for unit in units),
            MemType.ACCU_GRAD: sum(unit.gradients for unit in units),
            MemType.OPTIM_STATE: sum(unit.optimizer_state for unit in units),
        }

    def report(self, placement: Placement) -> Estimate:
        job, truncated, time = placement.job, self.model.truncated, placement.time
        by_stage = [stage_memory(placement, rank) for rank in range(job.strategy.pp)]
        fullest = max(by_stage, key=lambda each: each[0].peak_gib)
        width = 4 if job.config.train.precision == "fp32" else 2
        best = job.device.flops_per_s(width) if width == 4 else job.device.bf16_tflops * 1e12
        return Estimate(
            architecture=truncated.architecture,
            engine=self.model.engine.name,
            device=job.device.name,
            devices=job.devices,
            strategy=placement.summary,
            parameters=truncated.parameters,
            trainable_parameters=truncated.trainable,
            global_batch=job.global_batch,
            micro_batches=job.micro_batches,
            peak_gib=placement.peak / GIB,
            budget_gib=job.budget / GIB,
            fits=max(placement.peak, placement.caching_peak) <= job.budget and placement.fits_host,
            has_headroom=placement.is_safe,
            step_s=time.step_s,
            tokens_per_s=job.tokens / time.step_s,
            mfu=placement.flops / job.strategy.pp / time.step_s / best,
            bubble_rate=time.bubble_rate,
            chosen=as_overrides(chosen_values(placement)),
            notes=_notes(placement.pricing),
            stages=[stage for stage, _ in by_stage],
            ledger=[line for _, lines in by_stage for line in lines],
            placement=placement,
            frozen=frozen_costs(placement, fullest[1]),
            host=placement.host,
            **placement.split._asdict(),
        )


def chosen_values(placement: Placement) -> dict[str, Any]:
    """The values of the keys that were `auto`, and of those left out that it has turned on."""
    job, values = placement.job, dict[str, Any]()
    if job.strategy.pp > 1 and job.strategy.pp_layers == "auto":
        values["parallel.pp_layers"] = placement.counts
    if job.config.memory.recompute == "auto":
        values["memory.recompute"] = (
            placement.recompute if len(set(placement.recompute)) > 1 else placement.recompute[0]
        )
    if "tile" in job.chosen:
        values["memory.tile"] = job.config.memory.tile
    if job.config.memory.swap != job.swap:
        values["memory.swap"] = job.swap
    if "offload" in job.chosen or job.config.memory.offload == "auto":
        values["memory.offload"] = job.offload
    if job.has_chosen_cache:
        values["objective.precompute_ref_log_probs"] = True
    return values


def in_short(values: dict[str, Any]) -> list[str]:
    """For people: as overrides, but a long list with a setting for each block is summed up."""
    texts = dict(zip(values, as_overrides(values), strict=True))
    if _is_long(recompute := values.get("memory.recompute", ())):
        blocks = Counter(each if isinstance(each, str) else "+".join(each) for each in recompute)
        texts["memory.recompute"] = (
            f"memory.recompute by block ({', '.join(f'{way} in {n}' for way, n in blocks.items())})"
        )
    return list(texts.values())


def to_type(values: dict[str, Any]) -> dict[str, Any]:
    """If the cuts or the recomputation are a long list, both stay `auto`, which comes to the same."""
    balanced = {"parallel.pp_layers", "memory.recompute"}
    is_long = any(_is_long(values.get(key)) for key in balanced)
    return {key: value for key, value in values.items() if not (is_long and key in balanced)}


def _is_long(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) > _MOST_TYPED


def as_overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, separators=(',', ':')).replace(chr(34), '')}" for key, value in values.items()]


def _notes(pricing: Pricing) -> list[str]:
    job, what_ifs = pricing.job, pricing.job.config.estimate
    idle = {
        "token_factor": job.strategy.ep == 1 and "parallel.ep",
        "seq_chunks": job.pieces == 1 and "a pipeline whose schedule is not zbv",
        "low_memory_interleave": job.strategy.pp_schedule != "interleaved" and "parallel.pp_schedule=interleaved",
    }
    notes = [
        f"{what_ifs.setting(k)} changes nothing without {need}."
        for k, need in idle.items()
        if need and not what_ifs.is_default(k)
    ]
    if job.config.train.compile == "auto" and pricing.engine.name == "hyper_parallel":
        notes.append("train.compile=auto is priced as off. A run turns it on if it is long enough to gain by that.")
    text_config = pricing.head.shape.config
    is_eager = attention_implementation(text_config) == "eager" and hasattr(text_config, "num_attention_heads")
    if is_eager and not pricing.has_attention_kernel:
        notes.append(
            "Attention is priced as eager, with all its scores, as the installed transformers runs this model."
        )
    if job.documents > 1:
        notes.append(
            f"A row is priced as a pair of {job.documents} x {job.config.data.seq_len:,} tokens that share no prompt. "
            "A shared prompt is computed once, which saves its share of the time."
        )
    if pricing.ends.has_stand_in:
        name = type(pricing.model.objective).__name__
        notes.append(f"{name}.loss does not run without values, so it is priced as one pass over the logits.")
    return [*filter(None, [pricing.model.images.note]), *notes, *pricing.plan.notes]
