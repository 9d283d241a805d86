"""Following one rank through a step, action by action and layer by layer."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, zip_longest

from hyper_parallel.auto_parallel.sapp_nd.engines import Engine
from hyper_parallel.auto_parallel.sapp_nd.frozen import Scorer
from hyper_parallel.auto_parallel.sapp_nd.frozen_walk import FrozenWalk
from hyper_parallel.auto_parallel.sapp_nd.job import Layer
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.allocations import Allocations
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.formulas import Formulas
from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.auto_parallel.sapp_nd.time.pipeline import in_flight
from hyper_parallel.auto_parallel.sapp_nd.tracing.trace import Ends
from hyper_parallel.core.activation_memory.swap_group import AHEAD, AHEAD_WITH_TILES
from hyper_parallel.core.optimizer.adamw_8bit import workspace_bytes
from hyper_parallel.distributed.pipeline.schedule import Action, Kind

_OFFLOADED_BATCH_BYTES = 64 * 2**20
_MUON_COPIES = 5  # of a whole matrix: gathered, normalised, and the iteration's products


class Walk:
    def __init__(
        self,
        engine: Engine,
        formulas: Formulas,
        ends: Ends,
        side_bytes: Sequence[float],
        rank: int,
        stages: Mapping[int, Sequence[Layer]],
        frozen: Sequence[tuple[Scorer, Mapping[int, Sequence[Layer]]]] = (),
    ) -> None:
        """`frozen` has the models that are in memory beside this one, each with its stages on the rank."""
        job = engine.job
        self._engine, self._ends, self._side_bytes, self._stages = engine, ends, side_bytes, stages
        schedule = job.schedule(job.walked_micro_batches)
        self._actions, self._last_stage = schedule.actions[rank], len(schedule.stage_ranks) - 1
        self._source_of, self._timeline = schedule.source_of, schedule.ideal_timeline
        self._last_micro_batch = job.walked_micro_batches * job.pieces - 1
        self._postpones = job.strategy.pp_schedule == "zbv"
        self._pages = self._pooled_pages = 0.0
        self._ahead = AHEAD_WITH_TILES if job.config.memory.tile_tokens else AHEAD
        self._allocations = Allocations(keeps_buffers=not engine.device.is_accelerator)
        self._holder = engine.holder(self._allocations, list(chain(*stages.values())), formulas)
        self._frozen = [FrozenWalk(self._allocations, *each) for each in frozen]

        self._times = job.micro_batches / job.walked_micro_batches if job.strategy.pp_schedule == "gpipe" else 1.0
        """For how many micro-batches each one that is held stands."""
        if formula := formulas.in_flight.get(job.strategy.pp_schedule):
            held = sum(in_flight(self._actions).values()) / len(stages) / job.pieces
            self._times = formula(rank, job.strategy.pp, job.micro_batches) / held

    def run(self) -> Allocations:
        passes = {Kind.FORWARD: self._forward, Kind.BACKWARD: self._backward, Kind.WEIGHTS: self._weights}
        self._holder.load()
        self._hold_pixels()
        for _ in range(1 if self._engine.device.is_accelerator else 2):  # the first step fills the pools
            self._allocations.begin_step()
            with ExitStack() as kept:
                for frozen in self._frozen:
                    kept.enter_context(frozen.scored())
                for action in self._actions:
                    passes[action.kind](action)
                self._allocations.begin("reduction of the last gradients")
                self._holder.finish()
            self._update()
            self._holder.clear_gradients()
        return self._allocations

    def _hold_pixels(self) -> None:
        for layer in self._holder.layers:
            if self._engine.device.is_accelerator:
                self._allocations.hold_on_host(layer.pixels)
            else:
                self._holder.hold(layer, Term.PIXELS, layer.pixels)

    def _forward(self, action: Action) -> None:
        allocations, holder, layers = self._allocations, self._holder, self._stages[action.stage]
        sending: list[Layer] = []
        staying = self._staying(layers)
        for layer, following in zip_longest(layers, layers[1:]):
            allocations.begin(f"forward of {layer.name}")
            if layer is layers[0]:
                holder.begin_forward(layer)
                self._hold_around(action.stage, self._times)
            holder.before(layer, following, is_backward=False)
            allocations.touch(layer.name, layer.activations.forward_peak)
            allocations.hold(layer.name, layer.activations.kept, self._times)
            holder.after_forward(layer)
            sending += [layer] if layer.activations.swapped else []
            while len(sending) > (self._ahead if following and following.is_block else 0):
                if (sent := sending.pop(0)) is not staying:
                    self._move(sent, to_host=1)

    def _backward(self, action: Action) -> None:
        allocations, holder, layers = self._allocations, self._holder, self._stages[action.stage][::-1]
        is_last = action.micro_batch == self._last_micro_batch
        swapping = [layer for layer in layers if layer.activations.swapped]
        staying = self._staying(layers[::-1])
        reached, fetched = 0, int(staying is not None)
        is_sending = self._engine.holds_sent_gradient and action.stage > 0 and action.micro_batch > 0
        boundaries = self._boundary_bytes * (
            (action.stage != self._last_stage) + is_sending + self._is_receiving(action)
        )
        gradients = {Term.PIPELINE_BUFFERS: boundaries + self._side_bytes_around(action.stage)}
        allocations.hold(layers[0].name, gradients)
        for layer, following in zip_longest(layers, layers[1:]):
            allocations.begin(f"backward of {layer.name}")
            holder.before(layer, following, is_backward=True)
            reached += bool(layer.activations.swapped)
            while reached and fetched < min(reached + self._ahead, len(swapping)):
                self._move(swapping[fetched], to_host=-1)
                fetched += 1
            allocations.hold(layer.name, layer.activations.kept, -1)
            # It has the rotary tables that stayed, while the earlier blocks' copy comes back.
            has_both = layer is staying and self._engine.job.swap == "blocks"
            twice = {Term.HIDDEN: float(self._ends.shared_bytes * has_both)}
            allocations.hold(layer.name, twice)
            if not (holder.sends_lookups and layer.shape.kind == "embedding"):
                allocations.touch(layer.name, layer.activations.backward_peak)
            allocations.hold(layer.name, twice, -1)
            allocations.hold(layer.name, layer.activations.kept, 1 - self._times)
            holder.after_backward(layer)
            if self._postpones and layer.is_block:
                allocations.hold(layer.name, layer.activations.postponed)
            else:
                holder.take_gradients(layer, is_last)
        holder.end_backward(is_last)
        allocations.hold(layers[0].name, gradients, -1)
        self._hold_around(action.stage, -self._times)

    def _is_receiving(self, action: Action) -> bool:
        """Whether another rank has sent the input of a later forward by the end of `action`."""
        later = (each for each in self._actions[self._actions.index(action) :] if each.kind is Kind.FORWARD)
        sources = (each for each in map(self._source_of, later) if each and each.stage not in self._stages)
        return self._engine.receives_ahead and any(self._timeline[s][1] <= self._timeline[action][1] for s in sources)

    def _weights(self, action: Action) -> None:
        for layer in (layer for layer in reversed(self._stages[action.stage]) if layer.is_block):
            self._allocations.begin(f"weight gradients of {layer.name}")
            self._holder.take_gradients(layer, action.micro_batch == self._last_micro_batch)
        for layer in (layer for layer in self._stages[action.stage] if layer.is_block):
            self._allocations.hold(layer.name, layer.activations.postponed, -1)

    @property
    def _boundary_bytes(self) -> float:
        return self._ends.hidden_bytes * self._engine.sends_whole_hidden

    def _side_bytes_around(self, stage: int) -> float:
        return sum(self._side_bytes[stage : stage + 2])

    def _hold_around(self, stage: int, times: float) -> None:
        """What a micro-batch's pass through a stage holds outside its layers."""
        layers = self._stages[stage]
        self._holder.hold(layers[0], Term.HIDDEN, self._ends.shared_bytes, times)
        if self._engine.job.swap == "blocks":  # blocks save it, and so one copy goes with them
            self._hold_pages(self._ends.shared_bytes * times)
        if stage != self._last_stage:
            self._holder.hold(layers[-1], Term.PIPELINE_BUFFERS, self._boundary_bytes, times)
        if side_bytes := self._side_bytes_around(stage):
            self._holder.hold(layers[0], Term.PIPELINE_BUFFERS, side_bytes, times)

    def _staying(self, layers: Sequence[Layer]) -> Layer | None:
        """The last of a stage's blocks that swap, since backward starts there, unless it is the only one."""
        swapping = [layer for layer in layers if layer.activations.swapped]
        return swapping[-1] if len(swapping) > 1 else None

    def _move(self, layer: Layer, to_host: int) -> None:
        self._allocations.hold(layer.name, layer.activations.swapped, -to_host * self._times)
        self._hold_pages(sum(layer.activations.pinned.values()) * to_host * self._times)

    def _hold_pages(self, size: float) -> None:
        """On the CPU they come from a pool in the device's own memory, which never shrinks."""
        if self._engine.device.is_accelerator:
            self._allocations.hold_on_host(size)
            return
        self._pages += size
        self._allocations.hold("", {Term.SWAPPED_PAGES: max(self._pages - self._pooled_pages, 0)})
        self._pooled_pages = max(self._pooled_pages, self._pages)

    def _update(self) -> None:
        config = self._engine.job.config
        self._allocations.begin("optimizer step")
        self._holder.begin_update()
        for layer in self._holder.layers:
            largest = max((size for unit in layer.units for _, size in unit.matrices), default=0)
            working = 0.0
            if config.optimizer.name == "muon" and layer.is_block:
                working += _MUON_COPIES * largest * self._engine.strategy.tp
            if config.optimizer.name == "adamw_8bit" and config.memory.offload != "all":
                values = max((unit.trained_values // unit.shards for unit in layer.units), default=0)
                working += workspace_bytes(values, not self._engine.device.is_accelerator)
            if config.memory.offload == "optimizer":  # one batch arrives, one is updated and one leaves
                total = sum(unit.optimizer_state for each in self._holder.layers for unit in each.units)
                state = max((unit.optimizer_state * largest / unit.gathered for unit in layer.units), default=0)
                working += min(total, max(state, 2 * _OFFLOADED_BATCH_BYTES) + 4 * _OFFLOADED_BATCH_BYTES)
            self._allocations.touch(layer.name, {Term.OPTIMIZER_WORKSPACE: working})
