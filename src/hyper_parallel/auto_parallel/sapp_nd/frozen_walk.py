"""Following one rank through a frozen model's forwards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest

from hyper_parallel.auto_parallel.sapp_nd.frozen import Scorer
from hyper_parallel.auto_parallel.sapp_nd.job import Layer
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.allocations import Allocations
from hyper_parallel.auto_parallel.sapp_nd.memory_estimation.state import pinned_block
from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.distributed.step.teacher import BYTES_ON_DEVICE


class FrozenWalk:
    """Making it loads the model. One micro-batch stands for all, since none keeps anything for a backward."""

    def __init__(self, allocations: Allocations, scorer: Scorer, stages: Mapping[int, Sequence[Layer]]) -> None:
        self._allocations, self._pricing, self._stages = allocations, scorer.pricing, stages
        layers = list(chain(*stages.values()))
        allocations.roles |= {layer.name: scorer.role for layer in layers}
        self._head = next((each for each in layers if each.shape.kind == "head" and scorer.role == "teacher"), None)
        self._holder = scorer.pricing.engine.holder(allocations, layers, scorer.pricing.model.formulas)
        self._holder.load()

    @classmethod
    def peak_alone(cls, scorer: Scorer, stages: Mapping[int, Sequence[Layer]]) -> float:
        allocations = Allocations(keeps_buffers=not scorer.pricing.job.device.is_accelerator)
        allocations.begin_step()
        with cls(allocations, scorer, stages).scored():
            return allocations.peak

    @contextmanager
    def scored(self) -> Iterator[None]:
        """Within it, a teacher keeps its head gathered, and that head's inputs for the whole step."""
        self._hold_hidden_states(1)
        self._forwards()
        if self._head:
            self._holder.begin_forward(self._head)
        yield
        self._holder.finish()
        self._hold_hidden_states(-1)

    def _forwards(self) -> None:
        holder, job, ends = self._holder, self._pricing.job, self._pricing.ends
        # A rank hears nothing back from the next stage, so it holds all that it has sent until the last has left.
        side_bytes = max(map(self._pricing.side_bytes, range(len(self._pricing.truncated.blocks))))
        sent = (ends.hidden_bytes + side_bytes) * job.micro_batches * job.pieces
        senders = [layers[-1] for layers in self._stages.values() if layers[-1].shape.kind != "head"]
        for layer in senders:
            holder.hold(layer, Term.PIPELINE_BUFFERS, sent)
        for layers in self._stages.values():
            for layer, following in zip_longest(layers, layers[1:]):
                self._allocations.begin(f"forward of the {layer.name}")
                if layer is layers[0]:
                    holder.begin_forward(layer)
                    holder.hold(layer, Term.HIDDEN, ends.shared_bytes + ends.hidden_bytes)
                holder.before(layer, following, is_backward=False)
                self._allocations.touch(layer.name, layer.activations.forward_peak)
                holder.after_forward(layer)
            holder.hold(layers[0], Term.HIDDEN, ends.shared_bytes + ends.hidden_bytes, -1)
        for layer in senders:
            holder.hold(layer, Term.PIPELINE_BUFFERS, sent, -1)
        holder.finish()

    def _hold_hidden_states(self, times: int) -> None:
        """On an accelerator, the later ones wait on the host and come back one at a time."""
        if not self._head:
            return
        job = self._pricing.job
        tokens = job.rows * job.documents * job.config.data.seq_len / job.strategy.cp
        each = tokens * self._pricing.truncated.head_width * (4 if job.config.train.precision == "fp32" else 2)
        here = min(job.micro_batches, BYTES_ON_DEVICE // each) if job.device.is_accelerator else job.micro_batches
        self._holder.hold(self._head, Term.TEACHER_HIDDEN, each * min(here + 1, job.micro_batches), times)
        self._allocations.hold_on_host(pinned_block(each) * (job.micro_batches - here) * times)
