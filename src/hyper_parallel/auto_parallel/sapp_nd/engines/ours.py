"""This library's engine, as `core.fully_shard` and `distributed.pipeline` run it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from hyper_parallel.auto_parallel.sapp_nd.engines.base import Engine, Holder
from hyper_parallel.auto_parallel.sapp_nd.engines.host import checkpoint_bytes, offloaded_bytes
from hyper_parallel.auto_parallel.sapp_nd.job import Layer
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.formulas import LayerShape
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.state import UnitBytes
from hyper_parallel.auto_parallel.sapp_nd.replay import Style, WeightGradientTime
from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.auto_parallel.sapp_nd.time.network import hidden_s, host_link_s, memory_s, transfer_s
from hyper_parallel.auto_parallel.sapp_nd.time.operations import TransferHiding
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import WorkKind
from hyper_parallel.auto_parallel.sapp_nd.tracing.trace import Conditions
from hyper_parallel.core.communication.pieces import count_pieces
from hyper_parallel.core.fully_shard.bucket import LEAST_UNPACKED_BYTES
from hyper_parallel.core.fully_shard.lookups import are_few
from hyper_parallel.distributed.context_parallel import ulysses
from hyper_parallel.distributed.expert_parallel.layer import MOST_PIECES as EXPERT_PIECES
from hyper_parallel.distributed.tensor_parallel import row_pieces
from hyper_parallel.errors import ConfigError
from hyper_parallel.models.mixers.by_document import is_long

Key = tuple[str, bool]


class HyperParallel(Engine):
    name = "hyper_parallel"
    narrows = ("train.precision=fp8", "parallel.fp8_gather=true", "parallel.bf16_reduce=true")
    holds_sent_gradient = receives_ahead = True
    defaults: ClassVar[dict[str, Any]] = {}
    hooks = 30
    gradient_passes = 2  # for the norm, and in the update

    def check(self) -> None:
        if self.compiles and self.strategy.pp_schedule == "zbv":
            raise ConfigError("parallel.pp_schedule=zbv cannot run compiled blocks. Use train.compile=false.")
        if self.strategy.transport == "peer_memory" and self.device.is_accelerator:
            raise ConfigError("parallel.transport=peer_memory is for CPU ranks. Use parallel.transport=auto.")

    def conditions(self) -> Conditions:
        usual, config = super().conditions(), self.job.config
        avoids_square = is_long(config.data.seq_len) and config.model.overrides.get("attn_implementation") != "eager"
        has_documents = config.data.packing or self.job.documents > 1 or avoids_square
        needs_no_mask = usual.needs_no_mask or (has_documents and self.device.type != "npu")
        usual = replace(usual, needs_no_mask=needs_no_mask and self.strategy.cp == 1, fuses_all_attention=False)
        usual = replace(usual, keeps_frozen_weights_small=True)
        if usual.loss == "chunked" and self.strategy.pp_schedule == "gpipe":
            usual = replace(usual, loss="chunked_twice")
        return replace(usual, experts="grouped") if usual.experts == "stock" and self._postpones else usual

    def style(self, is_block: bool) -> Style:
        at_once: WeightGradientTime = "in_transfers" if self.overlaps_in_blocks and is_block else "returned"
        return Style(
            fuses=self.compiles and is_block,
            weight_gradients="postponed" if self._postpones and is_block else at_once,
            keeps_attention=self.strategy.ring_ranks == 1,
        )

    @property
    def overlaps_in_blocks(self) -> bool:
        is_split = max(self.strategy.tp, self.strategy.cp, self.strategy.ep) > 1
        return is_split and not self.compiles and not self.job.config.memory.tile_tokens

    def overlap(self, block: LayerShape, experts: int) -> TransferHiding:
        job, strategy = self.job, self.strategy
        if not self.overlaps_in_blocks:
            return TransferHiding(behind_weight_gradients=self.compiles and strategy.tp > 1)
        tokens = job.rows * job.documents * job.config.data.seq_len
        own = tokens // strategy.cp
        for_experts = own * strategy.ep * getattr(block.config, "num_experts_per_tok", 1) * EXPERT_PIECES
        sizes = {
            "tp": (own, row_pieces.MOST_PIECES),
            "ulysses": (tokens, ulysses.MOST_PIECES),
            "ep": (for_experts // experts if experts else 0, EXPERT_PIECES),
        }
        pieces = tuple((axis, count_pieces(size, self.device.type, most)) for axis, (size, most) in sizes.items())
        return TransferHiding(pieces, behind_weight_gradients=not self._postpones)

    @property
    def _postpones(self) -> bool:
        return self.strategy.pp_schedule == "zbv"

    def shares_memory(self, unit: UnitBytes) -> bool:
        sends = self.strategy.transport == "process_group" or self.strategy.narrow_transfers
        return unit.shards > 1 and not self.device.is_accelerator and not sends

    def decoded(self, unit: UnitBytes) -> int:
        """The bytes of the weights that pass through fp8, which they do even on one rank."""
        return unit.fp8_buffer * self.strategy.fp8_gather

    def sent_gradients(self, unit: UnitBytes) -> int:
        """With `bf16_reduce`."""
        return unit.reduce_buffer * 2 * unit.trained_values // max(unit.accumulated, 1)

    def gather_s(self, unit: UnitBytes) -> tuple[float, float]:
        """Decoding widens the codes and scales them in place. Encoding passes over a shard about seven times."""
        copying, sending = super().gather_s(unit)
        coding, spared = self.decoded(unit) * (3.5 + 7 / unit.shards), self.unpacked(unit)[0] * (2 - 2 / unit.shards)
        return copying + memory_s(self.device, coding - spared), sending

    def reduce_s(self, unit: UnitBytes) -> tuple[float, float]:
        if not self.strategy.bf16_reduce or unit.shards == 1:
            copying, sending = super().reduce_s(unit)
            spared = self.unpacked(unit)[1] * 2 * (not unit.is_cast)
            return copying + memory_s(self.device, unit.reduce_buffer * self.shares_memory(unit) - spared), sending
        sending = self.over_shards_s(WorkKind.ALL_TO_ALL, unit, sent := self.sent_gradients(unit))
        sending += host_link_s(self.device, unit.gradients) * self.is_offloaded
        return memory_s(self.device, unit.whole_gradients + 2 * sent + 3 * unit.gradients), sending

    def replicas_s(self, unit: UnitBytes) -> float:
        if not self.strategy.bf16_reduce:
            return super().replicas_s(unit)
        group, size = self.job.groups["replicas"], self.sent_gradients(unit) / unit.shards
        return sum(transfer_s(self.device, work, group, size) for work in (WorkKind.ALL_TO_ALL, WorkKind.ALL_GATHER))

    def all_gathers(self, unit: UnitBytes) -> bool:
        return unit.shards > 1 and not self.shares_memory(unit)

    def unpacked(self, unit: UnitBytes) -> tuple[int, int]:
        """How much of `gather_buffer`, and of `reduce_buffer`, is of parameters that travel without one."""
        if not self.all_gathers(unit) or self.is_offloaded or self.strategy.narrow_transfers:
            return 0, 0
        large = [each for each in unit.even_parts if each[0] >= LEAST_UNPACKED_BYTES[self.device.type] * unit.shards]
        return sum(weight for weight, _ in large), sum(gradient for _, gradient in large)

    def sends_lookups(self, ends: Sequence[Layer]) -> bool:
        """Whether the embedding's gradient travels as rows, and the head's beside the blocks' backward."""
        strategy = self.strategy
        table = next((unit for layer, unit in _units(ends) if layer.shape.kind == "embedding"), None)
        if (
            table is None
            or not self.unpacked(table)[1]
            or strategy.zero == 1
            or strategy.pp * strategy.dp_replicate > 1
        ):
            return False
        return are_few(self._lookups, table.shards, ends[0].shape.config.vocab_size // strategy.tp)

    @property
    def _lookups(self) -> int:
        return self.job.rows * self.job.documents * self.job.config.data.seq_len // self.strategy.cp

    def keeps_gradients(self, unit: UnitBytes) -> bool:
        """Whether autograd's gradients become the shards', with no message to travel in."""
        return unit.shards == self.strategy.dp_replicate == 1 and not self.is_offloaded

    def gathered(self, unit: UnitBytes) -> int:
        is_in_reach = unit.shards == 1 or (self.shares_memory(unit) and unit.is_end_to_end)
        in_reach = max(unit.whole_gradients * unit.is_cast, self.decoded(unit))
        return in_reach if is_in_reach and not self.is_offloaded else unit.gathered

    def over_shards_s(self, work: WorkKind, unit: UnitBytes, size: float) -> float:
        if not self.shares_memory(unit):
            return super().over_shards_s(work, unit, size)
        return 0.0 if work is WorkKind.ALL_GATHER else self.device.latency_us * 1e-6

    def hidden_of_ends_s(self, layers: Sequence[Layer]) -> float:
        """The embedding and head are all-gathered for the next step while the blocks are updated."""
        ends = (unit for layer, unit in _units(layers) if not layer.is_block and self.all_gathers(unit))
        updating = sum(self.update_s(unit) for layer, unit in _units(layers) if layer.is_block)
        gathering = hidden_s(self.device, updating, sum(self.gather_s(unit)[1] for unit in ends))
        return gathering + self.job.micro_batches * self._spared_by_lookups_s(layers)

    def _spared_by_lookups_s(self, layers: Sequence[Layer]) -> float:
        """Rows go in place of an untied table. The head's gradient has the link when the blocks' backward leaves it."""
        ends, blocks = ([layer for layer in layers if layer.is_block == is_block] for is_block in (False, True))
        if not self.sends_lookups(ends):
            return 0.0
        sending = {layer.shape.kind: self.reduce_s(unit)[1] for layer, unit in _units(ends)}
        head = sending.get("embedding" if any(layer.borrowed for layer in ends) else "head", 0.0)
        unsent = sending["embedding"] * (not any(layer.borrowed for layer in ends))
        busy = sum(
            self.reduce_s(unit)[1] + self.gather_s(unit)[1] * (not self.keeps_weights) for _, unit in _units(blocks)
        )
        idle = sum(layer.seconds.backward + layer.seconds.weights - layer.on_links[True] for layer in blocks) - busy
        table = next(unit for layer, unit in _units(ends) if layer.shape.kind == "embedding")
        share = self._lookups * table.shards * self.strategy.tp / ends[0].shape.config.vocab_size
        rows = self.over_shards_s(WorkKind.ALL_GATHER, table, share * self.sent_weights(table))
        return unsent - rows + hidden_s(self.device, max(idle, 0.0), head)

    def saved_on_host(self, layers: Sequence[Layer]) -> float:
        return checkpoint_bytes(self.job, layers) * self.device.is_accelerator

    def _holder_type(self) -> type[Holder]:
        return _Scheduler


class _Scheduler(Holder):
    engine: HyperParallel

    def offload(self, size: float) -> None:
        """`load` has counted it for the whole run."""

    def load(self) -> None:
        super().load()
        if self.engine.device.is_accelerator:
            self.allocations.hold_on_host(offloaded_bytes(self.engine.job, self.layers, self._formulas))
        self._allocated: set[Key] = set()
        self._arriving: set[Key] = set()
        self._current: set[Key] = set()
        self._unreduced: dict[Key, int] = {}
        self._delivered: set[Key] = set()
        self._begun: set[str] = set()
        self._under_way: list[tuple[Layer, UnitBytes]] = []
        trains = any(unit.whole_gradients for _, unit in _units(self.layers))
        self._last_block = next((layer.name for layer in reversed(self.layers) if layer.is_block and trains), None)
        self._has_accumulators = self.engine.strategy.zero == 1
        self.sends_lookups = self.engine.sends_lookups(self.ends)
        for layer, unit in _units(self.layers):
            self.hold(layer, Term.WHOLE_GRADIENTS, unit.accumulated * self._has_accumulators)
            if self.engine.shares_memory(unit):
                self.hold(layer, Term.GATHERED_WEIGHTS, unit.weights * (unit.shards - 1))
        self._map_mailboxes()

    def _map_mailboxes(self) -> None:
        """Two sets, with a shard of the largest bucket from each rank to each other."""
        largest: dict[bool, tuple[int, Layer]] = {}
        for layer, unit in (each for each in _units(self.layers) if self.engine.shares_memory(each[1])):
            bucket = [unit] if layer.is_block else [each for _, each in _units(self.ends)]
            whole = sum(max(each.gather_buffer, each.reduce_buffer) for each in bucket)  # any of it may be thawed
            if (size := 2 * (unit.shards - 1) * whole) > largest.get(unit.is_experts, (0,))[0]:
                largest[unit.is_experts] = size, layer
        for size, layer in largest.values():
            self.hold(layer, Term.REDUCE_BUFFERS, size)

    def begin_forward(self, first: Layer) -> None:
        self._unshard(self.ends, first)

    def before(self, layer: Layer, following: Layer | None, is_backward: bool) -> None:
        self._unshard([layer] if self.engine.keeps_weights else [layer, *self.ends], following)

    def after_forward(self, layer: Layer) -> None:
        if layer.is_block and (layer.name != self._last_block or self.engine.strategy.pp > 1):
            self._reshard(layer)

    def after_backward(self, layer: Layer) -> None:
        if layer.is_block:
            self._reshard(layer)

    def take_gradients(self, layer: Layer, is_last: bool) -> None:
        if self.sends_lookups and layer.shape.kind == "embedding":
            return
        self.meet_tied_gradients(layer)
        self.hold(layer, Term.WHOLE_GRADIENTS, sum(unit.whole_gradients for unit in layer.units))
        for unit in reversed(layer.units):
            self._collect(layer, unit)
            if layer.is_block and (is_last or self.engine.reduces_each_pass(layer, unit)):
                self._reduce([(layer, unit)])
        if self.sends_lookups and layer.is_block:
            self._begin_head_reduction()

    def end_backward(self, is_last: bool) -> None:
        if self.sends_lookups:
            self._end_with_lookups()
            return
        self.drop_tied_gradient()
        for layer in self.ends:
            self._reshard(layer)
        if self.engine.strategy.pp == 1 and (is_last or not self._has_accumulators):
            self._reduce(list(_units(self.ends)))

    def _end_with_lookups(self) -> None:
        """The head's whole gradient has stayed until its last stage, and the embedding has none."""
        self.drop_tied_gradient()
        for layer, unit in _units(self.ends):
            self.hold(layer, Term.WHOLE_GRADIENTS, self._unreduced.pop((layer.name, unit.is_experts), 0), -1)
            self._reshard(layer)
        self._deliver()
        for layer, unit in (each for each in _units(self.ends) if each[1].whole_gradients):
            if layer.name in self._begun:
                self.hold(layer, Term.REDUCE_BUFFERS, self._stage_of(unit), -1)
            elif (layer.name, unit.is_experts) in self._delivered:
                continue
            else:
                self._take(layer, unit, Term.REDUCE_BUFFERS, unit.reduce_buffer // unit.shards)
            self._adopt(layer, unit, [unit.reduce_buffer // unit.shards])
        self._begun.clear()

    def _stage_of(self, head: UnitBytes) -> int:
        stages = sum(len(layer.units) for layer in self.layers if layer.is_block) - 1
        return self.engine.unpacked(head)[1] // stages if stages > 1 else 0

    def _begin_head_reduction(self) -> None:
        is_tied = any(layer.borrowed for layer in self.ends)
        for layer, unit in _units(self.ends):
            if layer.shape.kind == ("embedding" if is_tied else "head") and layer.name not in self._begun:
                self._begun.add(layer.name)
                self.hold(layer, Term.REDUCE_BUFFERS, self._stage_of(unit))
                self._take(layer, unit, Term.REDUCE_BUFFERS, unit.reduce_buffer // unit.shards)

    def finish(self) -> None:
        for layer in self.layers:
            self._reshard(layer, is_step_over=True)
        if self.engine.strategy.pp > 1:
            self._reduce(list(_units(self.ends)))
        self._deliver()
        self._current.clear()

    def begin_update(self) -> None:
        if any(self.engine.all_gathers(unit) for _, unit in _units(self.ends)):
            self._unshard(self.ends, None)

    def clear_gradients(self) -> None:
        for layer, unit in _units(self.layers):
            if (layer.name, unit.is_experts) in self._delivered:
                self.hold_state(layer, Term.GRADIENTS, unit.gradients, -1)
                if not (self._leaves_device or self.engine.keeps_gradients(unit)):
                    self.hold(layer, Term.REDUCE_BUFFERS, unit.gradients)
                    self._give_back(layer, unit, Term.REDUCE_BUFFERS, unit.reduce_buffer // unit.shards)
        self._delivered.clear()

    @property
    def _leaves_device(self) -> bool:
        return self.engine.is_offloaded and self.engine.device.is_accelerator

    def _unshard(self, layers: Sequence[Layer], following: Layer | None) -> None:
        for layer, unit in _units(layers):
            key = layer.name, unit.is_experts
            if key not in self._current:
                self._prefetch(layer, unit)
                if key not in self._allocated:
                    self.hold(layer, Term.GATHERED_WEIGHTS, self.engine.gathered(unit) - self.engine.unpacked(unit)[0])
                self._take(layer, unit, Term.GATHER_BUFFERS, self.engine.decoded(unit))
                for size in (self.engine.decoded(unit), self._gather_buffer(unit)):
                    self._give_back(layer, unit, Term.GATHER_BUFFERS, size)
                self._arriving.remove(key)
                self._allocated.add(key)
                self._current.add(key)
        if following and following.units:
            self._prefetch(following, following.units[0])

    def _prefetch(self, layer: Layer, unit: UnitBytes) -> None:
        key = layer.name, unit.is_experts
        if key not in self._current and key not in self._arriving:
            self._arriving.add(key)
            self.hold(layer, Term.GATHERED_WEIGHTS, self.engine.unpacked(unit)[0] * (key not in self._allocated))
            self._take(layer, unit, Term.GATHER_BUFFERS, self._gather_buffer(unit))

    def _gather_buffer(self, unit: UnitBytes) -> int:
        travels = (unit.shards > 1 or self.engine.is_offloaded) and not self.engine.shares_memory(unit)
        packed = self.engine.sent_weights(unit) - self.engine.unpacked(unit)[0]
        return packed * bool(travels or self.engine.decoded(unit))

    def _reshard(self, layer: Layer, is_step_over: bool = False) -> None:
        if self.engine.strategy.zero < 3 or (self.engine.keeps_weights and not is_step_over):
            return
        for unit in layer.units:
            if (key := (layer.name, unit.is_experts)) in self._allocated:
                self.hold(layer, Term.GATHERED_WEIGHTS, self.engine.gathered(unit), -1)
                self._allocated.remove(key)
                self._current.discard(key)

    def _collect(self, layer: Layer, unit: UnitBytes) -> None:
        key = layer.name, unit.is_experts
        if not self._has_accumulators and key not in self._unreduced:
            self._unreduced[key] = unit.whole_gradients
            return
        if not self._has_accumulators:
            self.hold(layer, Term.WHOLE_GRADIENTS, unit.accumulated - self._unreduced[key])
            self._unreduced[key] = unit.accumulated
        self.hold(layer, Term.WHOLE_GRADIENTS, unit.whole_gradients, -1)

    def _reduce(self, bucket: list[tuple[Layer, UnitBytes]]) -> None:
        """The reduction before this one has had a layer's backward to finish in."""
        trained = [(layer, unit) for layer, unit in bucket if unit.whole_gradients]
        if trained:
            self._deliver()
        for layer, unit in (each for each in trained if self.engine.keeps_gradients(each[1])):
            self._keep(layer, unit)
        trained = [(layer, unit) for layer, unit in trained if not self.engine.keeps_gradients(unit)]
        for layer, unit in trained:
            for size in self._reduce_buffers(unit):
                self._take(layer, unit, Term.REDUCE_BUFFERS, size)
        for layer, unit in trained:
            whole, sent = self._unreduced.pop((layer.name, unit.is_experts), 0), self._sent_whole(unit)
            if whole == unit.accumulated:  # they are sent as they are, and otherwise cast
                whole, sent = whole - sent, 0
            self.hold(layer, Term.WHOLE_GRADIENTS, sent)
            self.hold(layer, Term.WHOLE_GRADIENTS, whole, -1)
        self._under_way += trained

    def _keep(self, layer: Layer, unit: UnitBytes) -> None:
        key = layer.name, unit.is_experts
        whole, new = self._unreduced.pop(key, 0), unit.gradients * (key not in self._delivered)
        is_adopted = whole == new  # else it is cast, and both exist for a moment
        self._delivered.add(key)
        self.hold(layer, Term.WHOLE_GRADIENTS, whole * is_adopted, -1)
        self.hold_state(layer, Term.GRADIENTS, new)
        self.hold(layer, Term.WHOLE_GRADIENTS, whole * (not is_adopted), -1)

    def _sent_whole(self, unit: UnitBytes) -> int:
        return self.engine.unpacked(unit)[1] * (not self._has_accumulators)

    def _reduce_buffers(self, unit: UnitBytes) -> list[int]:
        """The rank's own shard first."""
        shard = unit.reduce_buffer // unit.shards
        if unit.shards == 1 or self.engine.shares_memory(unit):
            return [shard]
        if self.engine.strategy.bf16_reduce:
            return [shard, *[self.engine.sent_gradients(unit)] * 2]
        packed = unit.reduce_buffer - self.engine.unpacked(unit)[1]
        return [shard, packed, *[shard] * (0 if self.engine.device.is_accelerator else unit.shards - 2)]

    def _deliver(self) -> None:
        for layer, unit in self._under_way:
            self.hold(layer, Term.WHOLE_GRADIENTS, self._sent_whole(unit), -1)
            self._adopt(layer, unit, self._reduce_buffers(unit))
        self._under_way = []

    def _adopt(self, layer: Layer, unit: UnitBytes, buffers: list[int]) -> None:
        """The step's first reduced shard becomes the gradients, and later ones are added to it."""
        if (key := (layer.name, unit.is_experts)) not in self._delivered:
            self._delivered.add(key)
            if not self._leaves_device:
                self.hold(layer, Term.REDUCE_BUFFERS, unit.gradients, -1)
                buffers = buffers[1:]
            self.hold_state(layer, Term.GRADIENTS, unit.gradients)
        for size in buffers:
            self._give_back(layer, unit, Term.REDUCE_BUFFERS, size)

    def _take(self, layer: Layer, unit: UnitBytes, term: Term, size: int) -> None:
        if size:
            self.allocations.take(layer.name, term, self.sized(layer, term, size), unit.is_experts)

    def _give_back(self, layer: Layer, unit: UnitBytes, term: Term, size: int) -> None:
        if size:
            self.allocations.give_back(layer.name, term, self.sized(layer, term, size), unit.is_experts)


def _units(layers: Sequence[Layer]) -> Iterator[tuple[Layer, UnitBytes]]:
    return ((layer, unit) for layer in layers for unit in layer.units)
