"""What all engines share. The defaults are those of one that shards, all-gathers and reduce-scatters layer by layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from hyper_parallel.auto_parallel.sapp_nd.job import Job, Layer
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.allocations import Allocations
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.formulas import Formulas, LayerShape
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.state import UnitBytes
from hyper_parallel.auto_parallel.sapp_nd.replay import Style
from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.auto_parallel.sapp_nd.time.network import host_link_s, memory_s, overlapped_s, transfer_s
from hyper_parallel.auto_parallel.sapp_nd.time.operations import Seconds, TransferHiding
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import WorkKind
from hyper_parallel.auto_parallel.sapp_nd.tracing.trace import Conditions
from hyper_parallel.auto_parallel.sapp_nd.truncated import has_special_attention
from hyper_parallel.config import RunConfig
from hyper_parallel.core.fully_shard.fp8_blocks import encoded_size
from hyper_parallel.errors import ConfigError

_HOST_BYTES_PER_S = 25e9  # a rank's share of its host's memory bandwidth


class Engine:
    name: ClassVar[str]
    defaults: ClassVar[dict[str, Any]] = {"memory.recompute": "none", "memory.loss": "full"}
    """For the keys that the user has not set."""
    hooks: ClassVar[float] = 0
    """What its host work for a layer's pass amounts to, in calls of an operator."""
    compiled_entry: ClassVar[float] = 44
    """Likewise for the guards and wrappers of `torch.compile`."""
    gradient_passes: ClassVar[int] = 4
    """Clipping reads the gradients twice and writes them, and the update reads them."""
    sends_whole_hidden: ClassVar[bool] = True
    """Whether a stage gathers its result from the `sp` ranks, and holds it until backward."""
    holds_sent_gradient: ClassVar[bool] = False
    """Whether a stage lets go of the gradient that it sent last only when its reader is known to have it."""
    receives_ahead: ClassVar[bool] = False

    narrows: ClassVar[tuple[str, ...]] = ()
    """Which it has of `train.precision=fp8`, `parallel.fp8_gather=true` and `parallel.bf16_reduce=true`."""

    def __init__(self, job: Job) -> None:
        self.job, self.device, self.strategy = job, job.device, job.strategy
        self.compiles = job.config.train.compile is True
        self.is_offloaded = job.offload == "all"

    @classmethod
    def completed(cls, config: RunConfig) -> RunConfig:
        for key, value in cls.defaults.items():
            name, _, field = key.partition(".")
            if field not in getattr(config, name).model_fields_set:
                config = config.with_values({key: value})
        return config

    def check(self) -> None:
        """Refuse what this engine cannot run."""
        return

    def check_arithmetic(self) -> None:
        train = self.job.config.train
        for setting in [train.setting("precision")] * (train.precision == "fp8") + self.strategy.narrow_transfers:
            if setting not in self.narrows:
                raise self.refuse(setting, "--engine hyper_parallel")
        if train.precision == "fp8" and self.device.is_accelerator and not self.device.fp8_tflops:
            raise ConfigError(
                f"train.precision=fp8 needs a card with products in fp8, and {self.device.name} has none. "
                "Use train.precision=bf16-mixed. A file that describes such a card gives fp8_tflops."
            )

    def refuse(self, setting: str, way_out: str) -> ConfigError:
        return ConfigError(f"--engine {self.name} has nothing like {setting}. Use {way_out}.")

    @classmethod
    def types(cls, precision: str) -> tuple[bool, bool]:
        """Whether the model is built in bf16, and whether its trained weights have fp32 masters."""
        return precision != "fp32", precision in ("bf16-mixed", "fp8")

    def conditions(self) -> Conditions:
        config, strategy = self.job.config, self.strategy
        plain = Conditions(config.data.seq_len, self.device.type, config.memory.loss, fuses_all_attention=True)
        plain = replace(plain, needs_no_mask=has_special_attention(config.model))
        plain = replace(plain, multiplies_in_fp8=config.train.precision == "fp8")
        return replace(plain, experts="travelling") if strategy.ep > 1 else plain

    def style(self, is_block: bool) -> Style:
        return Style(fuses=self.compiles)

    def overlap(self, block: LayerShape, experts: int) -> TransferHiding:
        return TransferHiding()

    def host_calls(self, is_block: bool) -> float:
        """In a layer's pass, besides those of its operators. The embedding and the head share their hooks."""
        return self.hooks / (1 if is_block else 2) + self.compiled_entry * (
            self.compiles and self.style(is_block).fuses
        )

    @cached_property
    def keeps_weights(self) -> bool:
        """Whether weights are gathered once a step."""
        return self.strategy.zero < 3 or (self.strategy.pp > 1 and not self.strategy.pp_regather)

    def sent_weights(self, unit: UnitBytes) -> int:
        """The bytes that an all-gather fills."""
        return unit.gather_buffer - (unit.fp8_buffer - encoded_size(unit.fp8_values)) * self.strategy.fp8_gather

    def reduces_each_pass(self, layer: Layer, unit: UnitBytes) -> bool:
        return self.strategy.zero > 1 and (self.strategy.pp == 1 or (layer.is_block and unit.shards > 1))

    def gathered(self, unit: UnitBytes) -> int:
        """The bytes that gathering adds."""
        return unit.gathered

    def resident(self, layer: Layer) -> float:
        """What the layer's parameters take for all of a long step."""
        total = 0.0
        for unit in layer.units:
            total += self.gathered(unit) * (self.keeps_weights or not layer.is_block)
            total += unit.accumulated * (not self.reduces_each_pass(layer, unit))
            total += (unit.weights + unit.gradients) * (not self.is_offloaded)
            total += unit.optimizer_state * (self.job.offload == "none")
        return total

    def saved_on_host(self, layers: Sequence[Layer]) -> float:
        """What saving takes of the host of an accelerator."""
        return 0.0

    def holder(self, books: Allocations, layers: Sequence[Layer], formulas: Formulas) -> "Holder":  # a released name
        return self._holder_type()(self, books, layers, formulas)

    def _holder_type(self) -> type["Holder"]:
        return Holder

    def pass_seconds(self, layer: Layer) -> Seconds:
        """With the traffic that every micro-batch causes."""
        forward, backward, weights = layer.seconds
        travel = [host_link_s(self.device, sum(layer.activations.swapped.values()))] * 2
        for unit in layer.units:
            if not self.keeps_weights:
                again = layer.is_block and unit.shards > 1
                copying, sending = self.gather_s(unit)
                forward, backward = forward + copying, backward + copying * again
                travel = [travel[0] + sending, travel[1] + sending * again]
            copying, sending = self.reduce_s(unit) if self.reduces_each_pass(layer, unit) else (self.add_s(unit), 0.0)
            weights, travel[1] = weights + copying, travel[1] + sending
        return Seconds(
            self._beside(layer, forward, travel[0]),
            self._beside(layer, backward + weights, travel[1], is_backward=True) - weights,
            weights,
        )

    def step_seconds(self, layer: Layer) -> float:
        """What the layer adds once to a step: traffic that the first and last pass do not hide, and its update."""
        total, travel = 0.0, [0.0, 0.0]
        for unit in layer.units:
            copying, sending = self.gather_s(unit) if self.keeps_weights else (0.0, 0.0)
            total, travel[0] = total + copying + self.update_s(unit), travel[0] + sending
            copying, sending = (0.0, 0.0) if self.reduces_each_pass(layer, unit) else self.reduce_s(unit)
            total += copying
            travel[1] += sending + self.replicas_s(unit)
        forward, backward = layer.seconds.forward, layer.seconds.backward + layer.seconds.weights
        passes = self._beside(layer, forward, travel[0]) + self._beside(layer, backward, travel[1], is_backward=True)
        return total + passes - forward - backward

    def scoring_seconds(self, layer: Layer) -> tuple[float, float]:
        """Without gradients: each forward, and what a pass over the step adds once. Only a pipeline keeps weights."""
        gathers = [self.gather_s(unit) for unit in layer.units]
        copying, sending = sum(each[0] for each in gathers), sum(each[1] for each in gathers)
        forward = layer.seconds.forward
        with_gather = self._beside(layer, forward + copying, sending)
        return (forward, with_gather - forward) if self.keeps_weights and self.strategy.pp > 1 else (with_gather, 0.0)

    def gather_s(self, unit: UnitBytes) -> tuple[float, float]:
        """The copies on the device, and the transfer."""
        sending = self.over_shards_s(WorkKind.ALL_GATHER, unit, self.sent_weights(unit))
        sending += host_link_s(self.device, unit.weights) * self.is_offloaded
        return memory_s(self.device, 2 * self.gathered(unit) + unit.weights * unit.is_cast), sending

    def reduce_s(self, unit: UnitBytes) -> tuple[float, float]:
        sending = self.over_shards_s(WorkKind.REDUCE_SCATTER, unit, unit.reduce_buffer)
        sending += host_link_s(self.device, unit.gradients) * self.is_offloaded
        return memory_s(self.device, unit.whole_gradients + unit.reduce_buffer + 2 * unit.gradients), sending

    def replicas_s(self, unit: UnitBytes) -> float:
        return self._over_replicas_s(unit.reduce_buffer / unit.shards)

    def add_s(self, unit: UnitBytes) -> float:
        """Of accumulating a micro-batch's gradients."""
        return memory_s(self.device, unit.whole_gradients + 2 * unit.accumulated)

    def update_s(self, unit: UnitBytes) -> float:
        """The update also reads and rewrites the weights, which are as large as the gradients, and the state."""
        moved = (self.gradient_passes + 2) * unit.gradients + 2 * unit.optimizer_state
        offload = self.job.offload
        if offload == "all" and self.device.is_accelerator:
            return moved / _HOST_BYTES_PER_S
        return memory_s(self.device, moved) + host_link_s(self.device, unit.optimizer_state) * (offload != "none")

    def over_shards_s(self, work: WorkKind, unit: UnitBytes, size: float) -> float:
        return transfer_s(self.device, work, self.job.groups["expert_shards" if unit.is_experts else "shards"], size)

    def _over_replicas_s(self, size: float) -> float:
        return transfer_s(self.device, WorkKind.ALL_REDUCE, self.job.groups["replicas"], size)

    def _beside(self, layer: Layer, compute: float, travel: float, is_backward: bool = False) -> float:
        """The embedding and head are gathered before all compute, and reduced after it."""
        if not layer.is_block:
            return compute + travel
        has_one_link = self.job.devices // self.strategy.pp <= self.device.devices_per_node
        return max(overlapped_s(self.device, compute, travel), travel + layer.on_links[is_backward] * has_one_link)

    def hidden_of_ends_s(self, layers: Sequence[Layer]) -> float:
        """Of the transfers of a rank's `layers`."""
        return 0.0


class Holder:
    """Records one rank's weights and gradients, as a step passes through its `layers`."""

    def __init__(self, engine: Any, allocations: Allocations, layers: Sequence[Layer], formulas: Formulas) -> None:
        self.engine, self.allocations, self.layers, self._formulas = engine, allocations, layers, formulas
        self.ends = [layer for layer in layers if not layer.is_block]
        self._borrower: Layer | None = None
        self.sends_lookups = False

    def hold(self, layer: Layer, term: Term, size: float, times: float = 1) -> None:
        if size:
            self.allocations.hold(layer.name, {term: self.sized(layer, term, size)}, times)

    def sized(self, layer: Layer, term: Term, size: float) -> float:
        return self._formulas.term(layer.shape, term, size)

    def hold_state(self, layer: Layer, term: Term, size: float, times: float = 1) -> None:
        """Where `memory.offload` puts it."""
        offload = self.engine.job.offload if self.engine.device.is_accelerator else "none"
        if offload == "all" or (offload == "optimizer" and term is Term.OPTIMIZER_STATE):
            self.offload(self.sized(layer, term, size) * times)
        else:
            self.hold(layer, term, size, times)

    def offload(self, size: float) -> None:
        self.allocations.hold_on_host(size)

    def load(self) -> None:
        for layer in self.layers:
            self.hold_state(layer, Term.WEIGHTS, sum(unit.weights for unit in layer.units))
            self.hold_state(layer, Term.OPTIMIZER_STATE, sum(unit.optimizer_state for unit in layer.units))

    def begin_forward(self, first: Layer) -> None: ...

    def before(self, layer: Layer, following: Layer | None, is_backward: bool) -> None: ...

    def after_forward(self, layer: Layer) -> None: ...

    def after_backward(self, layer: Layer) -> None: ...

    def take_gradients(self, layer: Layer, is_last: bool) -> None:
        """The layer's whole gradients exist now. `is_last` is for the step's last micro-batch."""

    def end_backward(self, is_last: bool) -> None: ...

    def finish(self) -> None:
        """Before the optimizer's step."""

    def begin_update(self) -> None: ...

    def clear_gradients(self) -> None: ...

    def meet_tied_gradients(self, layer: Layer) -> None:
        """The head's gradient of a tied table waits for the embedding's, and autograd then adds the two."""
        if layer.borrowed:
            self.drop_tied_gradient()
            self._borrower = layer
            self.hold(layer, Term.WHOLE_GRADIENTS, layer.borrowed)
        elif self._borrower and layer.shape.kind == "embedding":
            self.allocations.touch(layer.name, {Term.WHOLE_GRADIENTS: self._borrower.borrowed * 2})
            self.drop_tied_gradient()

    def drop_tied_gradient(self) -> None:
        if self._borrower:
            self.hold(self._borrower, Term.WHOLE_GRADIENTS, self._borrower.borrowed, -1)
        self._borrower = None
